"""The shape and types of a packed matrix, known before any of it is read."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels.packed.layout import UNIT, Packed, Packing
from inspan.kernels.toolchain import ceil_div


class Form(NamedTuple):
    """The fields are those of `Packed`. Rows of one form can lie in one matrix."""

    packing: Packing
    scales: torch.dtype
    floors: bool = False
    zeros: bool = False
    steps: torch.dtype | None = None
    order: tuple[int, ...] | None = None
    input_scale: float | None = None

    def empty(
        self,
        rows: Sequence[int],
        columns: int,
        device: torch.device,
        allocate: Callable[[Sequence[int], torch.dtype], Tensor] | None = None,
    ) -> Packed:
        packing, columns = self.packing, len(self.order) if self.order else columns
        blocks = ceil_div(columns, packing.block or columns)

        def plane(size: int, dtype: torch.dtype = torch.uint8) -> Tensor:
            if allocate:
                return allocate([*rows, size], dtype)
            return torch.empty(*rows, size, dtype=dtype, device=device)

        steps = plane(columns // packing.group, self.steps) if self.steps else None
        if packing.grid and packing.grid.extra_bytes:
            steps = plane(columns // UNIT * packing.grid.extra_bytes)
        return Packed(
            packing,
            plane(columns * packing.low_bits // 8),
            plane(blocks, self.scales),
            plane(columns * packing.high_bits // 8) if packing.high_bits else None,
            plane(blocks, self.scales) if self.floors else None,
            plane(blocks) if self.zeros else None,
            steps,
            torch.tensor(self.order, dtype=torch.int32).to(device) if self.order else None,
            self.input_scale,
        )


def common_form(forms: Sequence[Form]) -> Form | None:
    """One that holds the values of them all exactly, if any does. It has no order."""
    first, packings = forms[0], [form.packing for form in forms]
    block = math.gcd(*(packing.block for packing in packings))
    scales = first.scales if all(f.scales == first.scales for f in forms) else torch.float32
    if len({(f.packing.levels, f.packing.group, f.floors, f.steps) for f in forms}) == 1:
        widest = max(packings, key=lambda packing: packing.bits)
        is_static = all(form.input_scale == first.input_scale for form in forms)
        return first._replace(
            packing=widest._replace(block=block),
            scales=scales,
            zeros=any(form.zeros for form in forms),
            order=None,
            input_scale=first.input_scale if is_static else None,
        )
    if any(f.packing.levels == "fp8" or f.packing.has_fp8_steps or f.zeros for f in forms):
        return None
    if any(packing.grid for packing in packings):
        scales = torch.float32  # which can take in a grid's halvings
    return Form(Packing(8, block, zero=128, group=16), scales, floors=True, steps=torch.int16)
