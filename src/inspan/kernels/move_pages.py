"""Between a pool's many tensors and a stage, where each page is one run of bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from inspan.kernels.toolchain import jit, launch, target, tl

_BLOCK_WORDS = 4096


class Planes:
    """A pool's tensors, each as [pages, bytes], in the order in which a staged page has them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.bytes = [one.view(len(one), -1).view(torch.uint8) for one in tensors if one.numel()]
        self.page_bytes = sum(plane.shape[1] for plane in self.bytes)
        is_aligned = all((one.data_ptr() | one.shape[1]) % 4 == 0 for one in self.bytes)
        self.word = torch.int32 if is_aligned else torch.uint8
        self._blocks: Tensor | None = None

    @property
    def blocks(self) -> Tensor:
        """For each: its address in page 0; and in words, the stride, its place and what is left."""
        if self._blocks is None:
            rows, place, unit = [], 0, self.word.itemsize
            for plane in self.bytes:
                stride = plane.shape[1] // unit
                rows += [
                    (plane.data_ptr() + at * unit, stride, place + at, stride - at)
                    for at in range(0, stride, _BLOCK_WORDS)
                ]
                place += stride
            self._blocks = torch.tensor(rows).to(self.bytes[0].device)
        return self._blocks


def move_pages_reference(planes: Planes, pages: Tensor, stage: Tensor, to_stage: bool) -> None:
    """`stage` is [len(pages), a page's bytes]. On a CPU, NumPy keeps this to the one thread."""
    arrays: list[Any] = [pages.long(), stage, *planes.bytes]
    index, rows, *tensors = [one.numpy() for one in arrays] if stage.is_cpu else arrays
    place = 0
    for plane in tensors:
        own = slice(place, place := place + plane.shape[1])
        if to_stage:
            rows[:, own] = plane[index]
        else:
            plane[index] = rows[:, own]


def move_pages(planes: Planes, pages: Tensor, stage: Tensor, to_stage: bool) -> None:
    words = stage.view(planes.word)
    launch(
        _move_pages,
        (len(planes.blocks), len(pages)),
        *(planes.blocks, pages, words, words.shape[1], int(to_stage)),
        BLOCK=_BLOCK_WORDS,
        num_warps=target().warps(256),
    )


@jit("width", "to_stage")
def _move_pages(
    blocks: tl.tensor,
    pages: tl.tensor,
    stage: tl.tensor,
    width: tl.tensor,
    to_stage: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    block, row, index = blocks + 4 * tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    first = tl.load(block).to(tl.pointer_type(stage.dtype.element_ty))
    pooled = first + tl.load(pages + row) * tl.load(block + 1) + index
    staged = stage + (row.to(tl.int64) * width + tl.load(block + 2)) + index
    inside = index < tl.load(block + 3)
    if to_stage != 0:
        tl.store(staged, tl.load(pooled, inside), inside)
    else:
        tl.store(pooled, tl.load(staged, inside), inside)
