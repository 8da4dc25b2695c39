"""Matrices that every step reads whole, through two buffers on the card."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from inspan.kernels.packed.layout import Matrix
from inspan.model.offload.buffers import SideCopy, laid_in, side_stream


class _Buffer:
    def __init__(self, memory: Tensor, copy: SideCopy) -> None:
        self.memory = memory
        self.copy = copy
        self.holds = -1
        self.views: dict[int, Matrix] = {}


class StreamedMatrices:
    """As soon as one has been used, its buffer takes the next but one, so the bus is kept busy."""

    def __init__(self, largest: int, device: torch.device) -> None:
        stream = side_stream(device)
        self._buffers: Sequence[_Buffer] = [
            _Buffer(torch.empty(largest, dtype=torch.uint8, device=device), SideCopy(stream))
            for _ in range(2)
        ]
        self.scratch = self._buffers[0].memory  # until the first step
        self._sources: list[Tensor] = []
        self._matrices: list[Matrix] = []  # so that no other takes the identity of one
        self._indices: dict[int, int] = {}

    def add(self, matrix: Matrix, source: Tensor) -> None:
        """It lies in `source`. They are added in the order of their use, or else more is copied."""
        index = self._indices[id(matrix)] = len(self._matrices)
        self._matrices.append(matrix)
        self._sources.append(source)
        for buffer in self._buffers:
            buffer.views[index] = laid_in(buffer.memory, matrix)

    def around(self, product: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """The same product, which also takes these matrices."""

        def streamed(x: Tensor, weight: Matrix, *args: Any, **options: Any) -> Tensor:
            index = self._indices.get(id(weight))
            if index is None:
                return product(x, weight, *args, **options)
            buffer = self._holding(index, beside=index + 1)
            buffer.copy.join()
            out = product(x, buffer.views[index], *args, **options)
            self._holding(index + 1, beside=index + 2)
            self._holding(index + 2, beside=index + 1)
            return out

        return streamed

    def _holding(self, index: int, beside: int) -> _Buffer:
        """The last is followed by the next step's first."""
        index, beside = index % len(self._sources), beside % len(self._sources)
        first, second = self._buffers
        for buffer in self._buffers:
            if buffer.holds == index:
                return buffer
        buffer, source = second if first.holds == beside else first, self._sources[index]
        buffer.holds = index
        buffer.copy.start(lambda: buffer.memory[: len(source)].copy_(source, non_blocking=True))
        return buffer
