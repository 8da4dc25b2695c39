"""A captured graph with gaps, for work that a graph cannot hold."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor


class SegmentedGraph:
    """Graphs that share a `pool` share their scratch memory, so only one may run at a time."""

    _capturing: ClassVar["SegmentedGraph | None"] = None

    def __init__(self, work: Callable[[], object], pool: Any) -> None:
        self._pool = pool
        self._steps: list[Callable[[], object]] = []
        self._begin()
        SegmentedGraph._capturing = self
        try:
            work()
        finally:
            SegmentedGraph._capturing = None
        self._end()

    def replay(self) -> None:
        for step in self._steps:
            step()

    @classmethod
    def is_capturing(cls) -> bool:
        return cls._capturing is not None

    @classmethod
    def outside(cls, work: Callable[[], object]) -> None:
        """Do `work` now or, during a capture, at this point of every replay."""
        if graph := cls._capturing:
            graph._end()
            graph._steps.append(work)
            graph._begin()
        else:
            work()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._steps.append(self._graph.replay)
        # torch.cuda.graph would collect garbage each time. Other threads may use the driver.
        self._graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        with warnings.catch_warnings():  # nothing need lie between two gaps, or after the last
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            self._graph.capture_end()


def borrowed(x: Tensor) -> Tensor:
    """`x` for use in a gap. Like a captured kernel, it leaves the pool free to reuse the memory."""
    storage = torch._C._construct_storage_from_data_pointer(x.data_ptr(), x.device, x.nbytes)
    with torch.inference_mode(False):  # so that a replay may write to it in any mode
        empty = torch.empty(0, dtype=x.dtype, device=x.device)
        return empty.set_(storage, 0, x.shape, x.stride())
