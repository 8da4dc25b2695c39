"""RMS norm, fused with the residual addition before it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels.toolchain import await_inputs, jit, launch, padded, target, tl


class Norm(NamedTuple):
    weight: Tensor
    eps: float


def reference(residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
    """Add `delta` to `residual` in place, and return the sum's norm."""
    if delta is not None:
        residual += delta
    wide = residual.float()
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
    return (wide * scale * norm.weight).to(residual.dtype)


def add_norm(residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
    rows, width = residual.shape
    out = torch.empty_like(residual)
    block = padded(width)
    launch(
        _add_norm,
        (rows,),
        *(residual, delta, norm.weight, out, norm.eps),
        WIDTH=width,
        BLOCK=block,
        num_warps=target().warps(min(block // 8, 512)),
    )
    return out


@jit()
def _add_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside).to(tl.float32)
    await_inputs(OVERLAP)
    total = tl.load(residual + offsets, inside, other=0.0)
    if delta is not None:
        change = tl.load(delta + offsets, inside, other=0.0)
        total = (total.to(tl.float32) + change.to(tl.float32)).to(total.dtype)
        tl.store(residual + offsets, total, inside)
    wide = total.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    tl.store(out + offsets, wide * scale * gain, inside)
