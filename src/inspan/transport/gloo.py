"""Collectives on tensors in host memory, by PyTorch's Gloo."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from inspan.core.errors import Cause, InspanError
from inspan.transport.wires.bootstrap import Bootstrap

_TIMEOUT = timedelta(days=2)  # beyond any --stall-timeout: a frozen peer is for the engine


class GlooGroup:
    def __init__(self, bootstrap: Bootstrap, ranks: Sequence[int]) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout = _TIMEOUT
        self._group_rank = ranks.index(bootstrap.placement.rank)
        self._store = _Store(bootstrap)  # Gloo keeps only its C++ half alive
        with _explained():
            # Left alone, Gloo would listen wherever the host name resolves to.
            placement = bootstrap.placement
            names = os.environ.get("GLOO_SOCKET_IFNAME", "") if placement.spans_machines else ""
            named = [gloo.create_device(interface=name) for name in names.split(",") if name]
            options._devices = named or [gloo.create_device(hostname=placement.own.address)]
            self._gloo = gloo(self._store, self._group_rank, len(ranks), options)

    def all_reduce(self, x: Tensor) -> None:
        with _explained():
            self._gloo.allreduce([x]).wait()

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        with _explained():
            self._gloo.allgather([list(out)], [x]).wait()

    def gather(self, x: Tensor, out: Tensor | None) -> None:
        with _explained():
            self._gloo.gather([] if out is None else list(out), x, 0).wait()

    def send(self, x: Tensor) -> None:
        with _explained():
            self._gloo.send([x], 1 - self._group_rank, 0).wait()

    def receive(self, into: Tensor) -> None:
        with _explained():
            self._gloo.recv([into], 1 - self._group_rank, 0).wait()


class _Store(dist.Store):  # type: ignore[name-defined, misc]
    """As much of a store as Gloo needs to connect. PyTorch's own would open a port to anyone."""

    def __init__(self, bootstrap: Bootstrap) -> None:
        super().__init__()
        self._bootstrap = bootstrap

    def set(self, key: str, value: Any) -> None:
        self._bootstrap.put(key, bytes(value))

    def get(self, key: str) -> bytes:
        return self._bootstrap.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._bootstrap.get(key)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise InspanError(
            Cause.PEER_UNREACHABLE,
            f"Gloo failed: {error}",
            "Check GLOO_SOCKET_IFNAME, and allow TCP on all ports between the machines.",
        ) from None
