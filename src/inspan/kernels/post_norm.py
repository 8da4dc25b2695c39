"""Adding a block's output to the residual through an RMS norm of its own, as Gemma does."""

from __future__ import annotations

from torch import Tensor

from inspan.kernels import norm as rms
from inspan.kernels.norm import Norm, gain_of
from inspan.kernels.toolchain import await_inputs, jit, launch, padded, target, tl


def reference(residual: Tensor, delta: Tensor, norm: Norm) -> None:
    """In place. `delta` may come in parts, as for `add_norm`."""
    residual += rms.reference(delta.sum(0) if delta.ndim == 3 else delta, None, norm)


def norm_and_add(residual: Tensor, delta: Tensor, norm: Norm) -> None:
    rows, width = residual.shape
    block = padded(width)
    launch(
        _norm_and_add,
        (rows,),
        *(residual, delta, norm.weight, norm.eps),
        PLUS_ONE=norm.plus_one,
        PARTS=len(delta) if delta.ndim == 3 else 1,
        WIDTH=width,
        BLOCK=block,
        num_warps=target().warps(min(block // 8, 512)),
    )


@jit()
def _norm_and_add(
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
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
    total = tl.load(residual + offsets, inside, other=0.0).to(tl.float32)
    wide = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        first = part * tl.num_programs(0) * WIDTH
        wide += tl.load(delta + first + offsets, inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    tl.store(residual + offsets, total + wide * scale * gain, inside)
