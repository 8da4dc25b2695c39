"""A block's input: the sum of the streams' norms, each value times the sigmoid of its gate."""

from __future__ import annotations

import torch
from torch import Tensor

from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, tl

_BLOCK = 512


def reference(normed: Tensor, gates: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Both are [tokens, count × hidden]. Also returns zeros, for the block to add to."""
    mixed = (normed.float() * gates.float().sigmoid()).view(len(normed), count, -1).sum(1)
    return mixed.to(normed.dtype), torch.zeros_like(mixed, dtype=normed.dtype)


def mix_streams(normed: Tensor, gates: Tensor, count: int) -> tuple[Tensor, Tensor]:
    tokens, hidden = len(normed), normed.shape[1] // count
    mixed, zeros = (normed.new_empty(tokens, hidden) for _ in range(2))
    grid = tokens, ceil_div(hidden, _BLOCK)
    launch(_mix_streams, grid, normed, gates, mixed, zeros, count, hidden, _BLOCK)
    return mixed, zeros


@jit()
def _mix_streams(
    normed: tl.tensor,
    gates: tl.tensor,
    mixed: tl.tensor,
    zeros: tl.tensor,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = columns < HIDDEN, tl.zeros((BLOCK,), tl.float32)
    await_inputs(OVERLAP)
    for stream in tl.static_range(COUNT):
        own = (token * COUNT + stream) * HIDDEN + columns
        gate = tl.sigmoid(tl.load(gates + own, inside, other=0.0).to(tl.float32))
        total += tl.load(normed + own, inside, other=0.0).to(tl.float32) * gate
    tl.store(mixed + token * HIDDEN + columns, total, inside)
    tl.store(zeros + token * HIDDEN + columns, tl.zeros_like(total), inside)
