"""RMS norm or layer norm, fused with the residual addition before it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels.toolchain import await_inputs, jit, launch, padded, target, tl


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    plus_one: bool = False  # whether the gain is 1 + weight, which 16 bits would round
    bias: Tensor | None = None  # makes it a layer norm, which first takes away the mean


def reference(residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
    """Add `delta` to `residual` in place, and return the sum's norm.

    `delta` may come in parts that are yet to be added up: [parts, rows, width].
    """
    if delta is not None:
        residual += delta.sum(0) if delta.ndim == 3 else delta
    wide = residual.float()
    if norm.bias is not None:
        wide = wide - wide.mean(-1, keepdim=True)
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
    out = wide * scale * (norm.weight.float() + 1 if norm.plus_one else norm.weight)
    return (out if norm.bias is None else out + norm.bias).to(residual.dtype)


def add_norm(residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
    rows, width = residual.shape
    out = torch.empty_like(residual)
    block = padded(width)
    launch(
        _add_norm,
        (rows,),
        *(residual, delta, norm.weight, norm.bias, out, norm.eps),
        PLUS_ONE=norm.plus_one,
        PARTS=len(delta) if delta is not None and delta.ndim == 3 else 1,
        WIDTH=width,
        BLOCK=block,
        num_warps=target().warps(min(block // 8, 512)),
    )
    return out


@jit()
def gain_of(weight: tl.tensor, PLUS_ONE: tl.constexpr) -> tl.tensor:
    return weight.to(tl.float32) + 1.0 if PLUS_ONE else weight.to(tl.float32)


@jit()
def _add_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    PLUS_ONE: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = gain_of(tl.load(weight + columns, inside), PLUS_ONE)
    await_inputs(OVERLAP)
    total = tl.load(residual + offsets, inside, other=0.0)
    if delta is not None:
        exact = total.to(tl.float32)
        for part in tl.static_range(PARTS):
            first = part * tl.num_programs(0) * WIDTH
            exact += tl.load(delta + first + offsets, inside, other=0.0).to(tl.float32)
        total = exact.to(total.dtype)
        tl.store(residual + offsets, total, inside)
    wide = total.to(tl.float32)
    if bias is not None:
        wide = tl.where(inside, wide - tl.sum(wide) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    normed = wide * scale * gain
    if bias is not None:
        normed += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(out + offsets, normed, inside)
