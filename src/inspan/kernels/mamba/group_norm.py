"""SiLU gates on Mamba-2's output, and then an RMS norm over each group of heads.

A delta net's gates come after its norm, which spans one head.
"""

from __future__ import annotations

import torch
from torch import Tensor

from inspan.kernels.linear.activation import activate
from inspan.kernels.mamba.weights import MambaWeights
from inspan.kernels.toolchain import await_inputs, jit, launch, padded, target, tl


def reference(x: Tensor, inputs: Tensor, weights: MambaWeights) -> Tensor:
    gates = inputs[:, weights.filters.shape[1] : -weights.value_heads].float()
    groups: Tensor = (x * torch.nn.functional.silu(gates)).unflatten(1, (weights.key_heads, -1))
    groups *= torch.rsqrt(groups.square().mean(2, keepdim=True) + weights.eps)
    return groups.flatten(1) * weights.gain


def gate_and_norm(x: Tensor, inputs: Tensor, weights: MambaWeights) -> None:
    """In place."""
    size = x.shape[1] // weights.key_heads
    launch(
        _gate_and_norm,
        (len(x), weights.key_heads),
        *(x, inputs, weights.gain, weights.eps),
        GROUPS=weights.key_heads,
        SIZE=size,
        CHANNELS=weights.filters.shape[1],
        WIDTH=inputs.shape[1],
        TILE=padded(size),
        num_warps=target().warps(min(padded(size) // 8, 512)),
    )


@jit()
def _gate_and_norm(
    x: tl.tensor,
    inputs: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    columns, inside = tl.program_id(1) * SIZE + dims, dims < SIZE
    gains = tl.load(gain + columns, inside, other=0.0)
    await_inputs(OVERLAP)
    x += token * GROUPS * SIZE + columns
    gates = tl.load(inputs + token * WIDTH + CHANNELS + columns, inside, other=0.0)
    gated = tl.load(x, inside, other=0.0).to(tl.float32) * activate(gates.to(tl.float32), "silu")
    tl.store(x, gated * tl.rsqrt(tl.sum(gated * gated) / SIZE + eps) * gains, inside)
