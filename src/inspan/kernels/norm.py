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
    """Add `delta` to `residual` in place, and return the sum's norm.

    `delta` may come in parts that are yet to be added up: [parts, rows, width].
    """
    if delta is not None:
        residual += delta.sum(0) if delta.ndim == 3 else delta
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
        PARTS=len(delta) if delta is not None and delta.ndim == 3 else 1,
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
    PARTS: tl.constexpr,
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
        exact = total.to(tl.float32)
        for part in tl.static_range(PARTS):
            first = part * tl.num_programs(0) * WIDTH
            exact += tl.load(delta + first + offsets, inside, other=0.0).to(tl.float32)
        total = exact.to(total.dtype)
        tl.store(residual + offsets, total, inside)
    wide = total.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    tl.store(out + offsets, wide * scale * gain, inside)
