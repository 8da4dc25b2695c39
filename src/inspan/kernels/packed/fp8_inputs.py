"""Rounding inputs to fp8, so that a card's fp8 units can multiply them with fp8 weights."""

from __future__ import annotations

import torch
from torch import Tensor

from inspan.kernels.packed.layout import Matrix, Packed
from inspan.kernels.toolchain import await_inputs, jit, launch, padded, target, tl

TILE_COLUMNS = 128  # of a product in fp8, which applies a scale after each tile


def multiplies_in_fp8(x: Tensor, weight: Matrix) -> bool:
    return (
        isinstance(weight, Packed)
        and weight.packing.levels == "fp8"
        and weight.packing.block % TILE_COLUMNS == 0
        and x.dtype != torch.float32
        and target().fp8 is not None
    )


def reference(x: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """The rounded inputs and each row's scale, which is `scale` if there is one."""
    scales = x.float().abs().amax(1).clamp(min=1e-12) / 448
    if scale is not None:
        scales.fill_(scale)
    return (x / scales[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def inputs_for(x: Tensor, weight: Matrix) -> tuple[Tensor, Tensor | None]:
    """`x` and None, unless the product is to be in fp8.

    A byte is worth half as much in the `fnuz` type, in inputs and weights alike, so there the
    scales are four times as large.
    """
    if not multiplies_in_fp8(x, weight):
        return x, None
    assert isinstance(weight, Packed)
    (rows, width), fp8 = x.shape, target().fp8
    out, scales = torch.empty_like(x, dtype=fp8), x.new_empty(rows, dtype=torch.float32)
    launch(
        _round_to_fp8,
        (rows,),
        *(x, out, scales, weight.input_scale),
        WORTH=0.5 if fp8 == torch.float8_e4m3fnuz else 1.0,
        WIDTH=width,
        BLOCK=padded(width),
        num_warps=target().warps(min(padded(width) // 8, 512)),
    )
    return out, scales


@jit()
def _round_to_fp8(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    fixed_scale: tl.tensor,
    WORTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    values = tl.load(x + row * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)
    scale = fixed_scale
    if fixed_scale is None:
        scale = tl.maximum(tl.max(tl.abs(values)), 1e-12) / 448.0
    values = tl.clamp(values * (1.0 / scale), -448.0, 448.0, tl.PropagateNan.ALL)
    tl.store(out + row * WIDTH + columns, values * WORTH, columns < WIDTH)
    tl.store(scales + row, scale / (WORTH * WORTH))
