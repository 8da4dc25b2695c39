"""Joining a rank to the others by a given route."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from inspan.core.rendezvous import Rendezvous
from inspan.core.seats import Placement, Route
from inspan.transport.gloo import GlooGroup
from inspan.transport.group import Group
from inspan.transport.links import Links
from inspan.transport.segments import SegmentedGraph, borrowed
from inspan.transport.staged import Staged
from inspan.transport.wire_group import WireGroup
from inspan.transport.wires.meeting import Meeting


def connect(
    route: Route, placement: Placement, device: torch.device, rendezvous: Rendezvous
) -> Links:
    return _Links(route, Meeting(placement, rendezvous, repr(route)), device)


class _Links:
    def __init__(self, route: Route, meeting: Meeting, device: torch.device) -> None:
        def join(ranks: Sequence[int]) -> Group:
            among = meeting.about("+".join(map(str, ranks)))
            if route.transport == "gloo":
                return Staged(GlooGroup(among, ranks))
            return Staged(WireGroup(route.transport, among, ranks))

        self.begun = self.ended = 0
        placement = meeting.placement
        rank, self._size = placement.rank, placement.tensor_size
        first = rank - placement.tensor_rank
        self._groups: dict[str, Group] = {}
        if self._size > 1:
            self._groups["stage"] = join(range(first, first + self._size))
        if placement.stage > 0:
            self._groups["previous"] = join([rank - self._size, rank])
        if placement.stage < placement.stages - 1:
            self._groups["next"] = join([rank, rank + self._size])

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._size > 1:
            self._collective(self._groups["stage"].all_reduce, x)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        if self._size == 1:
            return x[None]
        out = x.new_empty(self._size, *x.shape)
        self._collective(self._groups["stage"].all_gather, x, out)
        return out

    def send(self, x: Tensor) -> None:
        self._counted(self._groups["next"].send, x)

    def receive(self, into: Tensor) -> None:
        self._counted(self._groups["previous"].receive, into)

    def check(self) -> None:
        for group in self._groups.values():
            group.check()

    def _collective(self, call: Callable[..., None], *tensors: Tensor) -> None:
        if SegmentedGraph.is_capturing():
            SegmentedGraph.outside(partial(self._counted, call, *map(borrowed, tensors)))
        else:
            self._counted(call, *tensors)

    def _counted(self, call: Callable[..., None], *tensors: Tensor) -> None:
        self.begun += 1
        call(*tensors)
        self.ended += 1
