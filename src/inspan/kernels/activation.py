"""The gated activation: SiLU of a row's first half, times its second half."""

from __future__ import annotations

import torch
from torch import Tensor

from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, tl

_BLOCK = 1024


def reference(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (torch.nn.functional.silu(gate) * up).to(gate_up.dtype)


def gated_activation(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    launch(_activation, (rows * ceil_div(width, _BLOCK),), gate_up, out, WIDTH=width, BLOCK=_BLOCK)
    return out


@jit()
def gate_with_silu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate / (1.0 + tl.exp(-gate)) * up


@jit()
def _activation(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    await_inputs(OVERLAP)
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate_with_silu(gate, up), inside)
