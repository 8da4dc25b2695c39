"""What a rank may ask of the others, and joining it to them by its groups' routes."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from inspan.core.ipc.rendezvous import Rendezvous
from inspan.core.protocol.ranks import Group, LinkRoute, Placement, Routes, is_stage
from inspan.transport.gloo import GlooGroup
from inspan.transport.in_graph import InGraph
from inspan.transport.nccl import NcclGroup
from inspan.transport.segments import SegmentedGraph, borrowed
from inspan.transport.staged import Staged
from inspan.transport.wire_group import WireGroup
from inspan.transport.wires.bootstrap import Bootstrap

_NARROW_FROM_BYTES = 32 << 10  # below this, converting takes as long as the bytes that it saves


class Collectives(Protocol):
    """Over the rank's pipeline stage. They may be captured in a SegmentedGraph.

    Tensors are contiguous, of any floating type, and on the rank's device.
    """

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum, with the same bits on every rank. `x` may be overwritten."""

    def all_gather(self, x: Tensor) -> Tensor:
        """[ranks, *x.shape]."""

    def gather(self, x: Tensor) -> Tensor | None:
        """As `all_gather` on the stage's first rank, and None on the others. Never in a graph."""


class _Link:
    """One group on its route. A stage sums and gathers, and a pair only sends and receives."""

    def __init__(
        self, group: Group, route: LinkRoute, bootstrap: Bootstrap, device: torch.device
    ) -> None:
        self.group, self._bulk_bytes = group, route.bulk_bytes
        self._small = _Rung(group, route, bootstrap, device)
        self._bulk = route.bulk and _Rung(group, route.bulk, bootstrap.scoped("bulk"), device)

    def rung_for(self, x: Tensor) -> "_Rung":
        if not x.is_contiguous():
            raise ValueError("only contiguous tensors can pass between ranks")
        return self._bulk if self._bulk and x.nbytes >= self._bulk_bytes else self._small

    def check(self) -> None:
        self._small.check()
        if self._bulk:
            self._bulk.check()


class _Rung:
    """One group on one transport."""

    def __init__(
        self, group: Group, rung: LinkRoute, bootstrap: Bootstrap, device: torch.device
    ) -> None:
        self.plain = _join(group, rung, bootstrap)
        self._in_graph = None
        if rung.in_graph:
            self._in_graph = InGraph(rung.transport, bootstrap.scoped("board"), group, device)
        if not is_stage(group, bootstrap.placement.tensor_size):
            # NCCL connects a pair on its first message, and holds up the sender to do so.
            move = self.plain.send if bootstrap.placement.rank == group[0] else self.plain.receive
            move(torch.zeros(1, device=device))

    def carrier(self, x: Tensor) -> NcclGroup | Staged | InGraph:
        return self._in_graph if self._in_graph and self._in_graph.takes(x) else self.plain

    def check(self) -> None:
        self.plain.check()
        if self._in_graph:
            self._in_graph.check()


def _join(group: Group, rung: LinkRoute, bootstrap: Bootstrap) -> NcclGroup | Staged:
    if rung.transport == "nccl":
        return NcclGroup(bootstrap, group)
    if rung.transport == "gloo":
        return Staged(GlooGroup(bootstrap, group))
    return Staged(WireGroup(rung.transport, bootstrap, group))


class Links:
    """Every rank makes these at once, on a thread that lasts. They last as long as the process.

    Waits release the GIL and yield the core. A dead peer raises; a frozen one is for the engine.
    """

    narrows = False  # whether large float32 sums and gathers travel as bfloat16, on all its stage

    def __init__(
        self,
        routes: Routes,
        placement: Placement,
        device: torch.device,
        rendezvous: Rendezvous,
        announce: Callable[[Group], None] = lambda group: None,
    ) -> None:
        """Joins those of `routes` that the rank is in. With one order for all, none deadlocks."""
        self.begun = self.ended = 0  # calls, which the watchdog counts
        self.group: Group = ()  # that is in a call, or has failed
        self._size = placement.tensor_size
        self._is_first = placement.tensor_rank == 0
        self._all: list[_Link] = []
        for group, route in routes.items():
            if placement.rank not in group:
                continue
            announce(group)
            bootstrap = Bootstrap(placement, rendezvous, f"{group}/{route!r}")
            self._all.append(link := _Link(group, route, bootstrap, device))
            if is_stage(group, self._size):
                self._stage = link
            elif placement.rank == group[0]:
                self._next = link
            else:
                self._previous = link

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.narrows and _is_wide(x):
            return x.copy_(self.all_reduce(x.bfloat16()))
        if self._size > 1:
            carrier = self._stage.rung_for(x).carrier(x)
            self._collective(carrier, carrier.all_reduce, x)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        if self._size == 1:
            return x[None]
        carrier, out = self._stage.rung_for(x).carrier(x), x.new_empty(self._size, *x.shape)
        self._collective(carrier, carrier.all_gather, x, out)
        return out

    def gather(self, x: Tensor) -> Tensor | None:
        if self._size == 1:
            return x[None]
        if self.narrows and _is_wide(x):
            gathered = self.gather(x.bfloat16())
            return None if gathered is None else gathered.float()
        out = x.new_empty(self._size, *x.shape) if self._is_first else None
        self._counted(self._stage, partial(self._stage.rung_for(x).carrier(x).gather, x, out))
        return out

    def send(self, x: Tensor) -> None:
        """To its like in the next stage. The host does not wait, and `x` may be reused at once."""
        self._counted(self._next, self._next.rung_for(x).plain.send, x)

    def receive(self, into: Tensor) -> None:
        self._counted(self._previous, self._previous.rung_for(into).plain.receive, into)

    def check(self) -> None:
        """Raises if a collective that ended on the device gave up. Never waits for the device."""
        for link in self._all:
            try:
                link.check()
            except Exception:
                self.group = link.group
                raise

    def _collective(self, carrier: object, call: Callable[..., None], *tensors: Tensor) -> None:
        if SegmentedGraph.is_capturing() and isinstance(carrier, Staged):
            later = partial(self._counted, self._stage, call, *map(borrowed, tensors))
            SegmentedGraph.outside(later)
        else:
            self._counted(self._stage, call, *tensors)

    def _counted(self, link: _Link, call: Callable[..., None], *tensors: Tensor) -> None:
        self.group = link.group
        self.begun += 1
        call(*tensors)
        self.ended += 1
        self.group = ()


def _is_wide(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.nbytes >= _NARROW_FROM_BYTES
