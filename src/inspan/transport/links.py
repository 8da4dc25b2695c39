"""What a rank may ask of the others, and joining it to them by a given route."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from inspan.core.ipc.rendezvous import Rendezvous
from inspan.core.protocol.ranks import LinkRoute, Placement
from inspan.transport.gloo import GlooGroup
from inspan.transport.in_graph import InGraph
from inspan.transport.nccl import NcclGroup, library_version
from inspan.transport.segments import SegmentedGraph, borrowed
from inspan.transport.staged import Staged
from inspan.transport.wire_group import WireGroup
from inspan.transport.wires.bootstrap import Bootstrap

# Some ranks on one transport: a stage, or a pair from two stages, which only sends and receives.
Group = NcclGroup | Staged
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


class _Groups:
    """A rank's groups on one transport: its stage, and its pairs with the stages either side."""

    def __init__(self, route: LinkRoute, bootstrap: Bootstrap, device: torch.device) -> None:
        self._route, self._bootstrap = route, bootstrap
        self.all: list[Group | InGraph] = []
        self._in_graph: InGraph | None = None
        placement = bootstrap.placement
        rank, size = placement.rank, placement.tensor_size
        if size > 1:
            ranks = range(rank - placement.tensor_rank, rank - placement.tensor_rank + size)
            self._stage = self._join(ranks)
            if route.in_graph and placement.own.device is not None:
                self._in_graph = InGraph(route.transport, bootstrap.scoped("board"), ranks, device)
                self.all.append(self._in_graph)
        # NCCL connects a pair on its first message, and holds up the sender to do so.
        if placement.stage > 0:
            self.previous = self._join([rank - size, rank])
            self.previous.receive(torch.empty(1, device=device))
        if placement.stage < placement.stages - 1:
            self.next = self._join([rank, rank + size])
            self.next.send(torch.zeros(1, device=device))

    def stage(self, x: Tensor) -> Group | InGraph:
        return self._in_graph if self._in_graph and self._in_graph.takes(x) else self._stage

    def _join(self, ranks: Sequence[int]) -> Group:
        transport, bootstrap = self._route.transport, self._bootstrap.scoped(str(ranks))
        if transport == "nccl" and not _share_a_library(bootstrap, ranks):
            transport = "tcp" if bootstrap.placement.spans_machines else "shm"
        if transport == "nccl":
            group: Group = NcclGroup(bootstrap, ranks)
        elif transport == "gloo":
            group = Staged(GlooGroup(bootstrap, ranks))
        else:
            group = Staged(WireGroup(transport, bootstrap, ranks))
        self.all.append(group)
        return group


def _share_a_library(bootstrap: Bootstrap, ranks: Sequence[int]) -> bool:
    """NCCL joins neither RCCL nor another version of itself, and a CPU has neither."""
    placement = bootstrap.placement
    own = "" if placement.own.device is None else f"{bool(torch.version.hip)} {library_version()}"
    bootstrap.put(f"library-{placement.rank}", own.encode())
    libraries = {bootstrap.get(f"library-{rank}") for rank in ranks}
    return len(libraries) == 1 and bool(own)


class Links:
    """Every rank makes these at once, on a thread that lasts. They last as long as the process.

    Waits release the GIL and yield the core. A dead peer raises; a frozen one is for the engine.
    """

    narrows = False  # whether large float32 sums and gathers travel as bfloat16, on all its stage

    def __init__(
        self, route: LinkRoute, placement: Placement, device: torch.device, rendezvous: Rendezvous
    ) -> None:
        bootstrap = Bootstrap(placement, rendezvous, repr(route))
        self.begun = self.ended = 0  # calls, which the watchdog counts
        self._size = placement.tensor_size
        self._is_first = placement.tensor_rank == 0
        self._small = _Groups(route, bootstrap, device)
        self._bulk = _Groups(route.bulk, bootstrap.scoped("bulk"), device) if route.bulk else None
        self._bulk_bytes = route.bulk_bytes

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.narrows and _is_wide(x):
            return x.copy_(self.all_reduce(x.bfloat16()))
        if self._size > 1:
            group = self._groups_for(x).stage(x)
            self._collective(group, group.all_reduce, x)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        if self._size == 1:
            return x[None]
        group, out = self._groups_for(x).stage(x), x.new_empty(self._size, *x.shape)
        self._collective(group, group.all_gather, x, out)
        return out

    def gather(self, x: Tensor) -> Tensor | None:
        if self._size == 1:
            return x[None]
        if self.narrows and _is_wide(x):
            gathered = self.gather(x.bfloat16())
            return None if gathered is None else gathered.float()
        out = x.new_empty(self._size, *x.shape) if self._is_first else None
        self._counted(partial(self._groups_for(x).stage(x).gather, x, out))
        return out

    def send(self, x: Tensor) -> None:
        """To its like in the next stage. The host does not wait, and `x` may be reused at once."""
        self._counted(self._groups_for(x).next.send, x)

    def receive(self, into: Tensor) -> None:
        self._counted(self._groups_for(into).previous.receive, into)

    def check(self) -> None:
        """Raises if a collective that ended on the device gave up. Never waits for the device."""
        for group in self._small.all + (self._bulk.all if self._bulk else []):
            group.check()

    def _groups_for(self, x: Tensor) -> _Groups:
        if not x.is_contiguous():
            raise ValueError("only contiguous tensors can pass between ranks")
        return self._bulk if self._bulk and x.nbytes >= self._bulk_bytes else self._small

    def _collective(self, group: object, call: Callable[..., None], *tensors: Tensor) -> None:
        if SegmentedGraph.is_capturing() and isinstance(group, Staged):
            SegmentedGraph.outside(partial(self._counted, call, *map(borrowed, tensors)))
        else:
            self._counted(call, *tensors)

    def _counted(self, call: Callable[..., None], *tensors: Tensor) -> None:
        self.begun += 1
        call(*tensors)
        self.ended += 1


def _is_wide(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.nbytes >= _NARROW_FROM_BYTES
