"""The RMS norm of each value head's output, times the SiLU or the sigmoid of its gate."""

from __future__ import annotations

import torch
from torch import Tensor

from inspan.kernels.delta.recurrent_state import SPAN, StateLayout
from inspan.kernels.delta.weights import DeltaWeights
from inspan.kernels.linear.activation import activate
from inspan.kernels.step import read_row
from inspan.kernels.toolchain import await_inputs, jit, launch, padded, target, tl


def reference(heads: Tensor, inputs: Tensor, weights: DeltaWeights) -> Tensor:
    """From [tokens, value heads, value size] to [tokens, values], in float32."""
    scale = torch.rsqrt(heads.square().mean(2, keepdim=True) + weights.output_eps)
    gates = inputs[:, weights.filters.shape[1] : -2 * weights.value_heads]
    function = torch.sigmoid if weights.sigmoid_gate else torch.nn.functional.silu
    return (heads * scale * weights.gain).flatten(1) * function(gates.float())


def norm_and_gate(out: Tensor, inputs: Tensor, weights: DeltaWeights, layout: StateLayout) -> None:
    """In place, for the rows that are not decoding."""
    launch(
        _norm_and_gate,
        (len(layout.spans), weights.value_heads),
        *(out, inputs, weights.gain, layout.spans, weights.output_eps),
        VALUE_HEADS=weights.value_heads,
        VALUE_SIZE=weights.value_size,
        CHANNELS=weights.filters.shape[1],
        WIDTH=inputs.shape[1],
        SIGMOID=weights.sigmoid_gate,
        TILE_TOKENS=SPAN,
        TILE_VALUES=padded(weights.value_size),
        num_warps=target().warps(512),
    )


@jit()
def gated(
    x: tl.tensor,
    gates: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    SIGMOID: tl.constexpr,
) -> tl.tensor:
    scale = tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / SIZE + eps)
    wide = gates.to(tl.float32)
    return x * scale * gain * (tl.sigmoid(wide) if SIGMOID else activate(wide, "silu"))


@jit()
def _norm_and_gate(
    out: tl.tensor,
    inputs: tl.tensor,
    gain: tl.tensor,
    spans: tl.tensor,
    eps: tl.tensor,
    VALUE_HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIGMOID: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_VALUES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first, count, _, _ = read_row(spans, tl.program_id(0))
    index = tl.arange(0, TILE_TOKENS)[:, None]
    dims = tl.arange(0, TILE_VALUES)[None, :]
    inside = (index < count) & (dims < VALUE_SIZE)
    columns = tl.program_id(1) * VALUE_SIZE + dims
    gains = tl.load(gain + dims, dims < VALUE_SIZE, other=0.0)
    await_inputs(OVERLAP)
    out += (first + index) * VALUE_HEADS * VALUE_SIZE + columns
    x = tl.load(out, inside, other=0.0).to(tl.float32)
    gates = tl.load(inputs + (first + index) * WIDTH + CHANNELS + columns, inside, other=0.0)
    tl.store(out, gated(x, gates, gains, eps, VALUE_SIZE, SIGMOID), inside)
