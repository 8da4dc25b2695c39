"""Captured forward passes for steps that only decode, one for each of some batch sizes."""

import bisect
from collections.abc import Callable

import torch
from torch import Tensor

from inspan.transport.segments import SegmentedGraph
from inspan.worker.transfer import Packet

_MOST_ROWS = 512  # past this a step outlasts its launches, so a graph gains nothing


def graph_sizes(max_rows: int) -> list[int]:
    """Largest first, so that the smaller graphs fit in the memory that it took."""
    most = min(max_rows, _MOST_ROWS)
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, most, 16)]
    return [most, *(size for size in reversed(sizes) if size < most)]


class DecodeGraphs:
    def __init__(self) -> None:
        self._graphs: dict[int, tuple[SegmentedGraph, Tensor]] = {}
        self._pool: object = None
        self._sizes: list[int] = []

    def __len__(self) -> int:
        return len(self._sizes)

    def capture(self, size: int, inputs: Tensor, forward: Callable[[], object]) -> None:
        """`forward` must read the step from `inputs` and leave its result in a lasting tensor."""
        forward()  # compiling and loading kernels cannot happen inside a capture
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        self._graphs[size] = SegmentedGraph(forward, self._pool), inputs
        bisect.insort(self._sizes, size)

    def size_for(self, rows: int) -> int | None:
        index = bisect.bisect_left(self._sizes, rows)
        return self._sizes[index] if index < len(self._sizes) else None

    def replay(self, size: int, step: Packet) -> None:
        graph, inputs = self._graphs[size]
        step.overwrite(inputs)
        graph.replay()
