"""The causal convolution of each channel, then SiLU.

A delta net's queries and keys then get unit length. Mamba-2's do not, and it has a bias.
"""

from __future__ import annotations

import torch
from torch import Tensor

from inspan.kernels.delta.recurrent_state import SPAN, StateLayout
from inspan.kernels.delta.weights import DeltaWeights
from inspan.kernels.linear.activation import activate
from inspan.kernels.mamba.weights import MambaWeights
from inspan.kernels.step import read_row
from inspan.kernels.toolchain import await_inputs, jit, launch, padded, target, tl


def reference(
    inputs: Tensor, weights: DeltaWeights | MambaWeights, recent: Tensor, start: int
) -> Tensor:
    """One row's [tokens, channels] in float32, from position `start`. `recent` is its ring."""
    taps, channels = weights.filters.shape
    seen = torch.cat([recent.roll(-start, 0), inputs[:, :channels].float()])
    recent.copy_(seen[len(inputs) :].roll(start + len(inputs), 0))
    windows = seen.unfold(0, taps, 1)[-len(inputs) :]
    total = (windows * weights.filters.T).sum(2)
    if isinstance(weights, MambaWeights):
        return torch.nn.functional.silu(total + weights.filter_bias)
    out = torch.nn.functional.silu(total)
    heads = out[:, : 2 * weights.key_heads * weights.key_size].unflatten(1, (-1, weights.key_size))
    heads *= torch.rsqrt(heads.square().sum(2, keepdim=True) + 1e-6)
    return out


def convolve(
    inputs: Tensor, weights: DeltaWeights | MambaWeights, recent: Tensor, layout: StateLayout
) -> Tensor:
    """The rows that are not decoding. The others' results are left unwritten."""
    taps, channels = weights.filters.shape
    out = inputs.new_empty(len(inputs), channels)
    bias = weights.filter_bias if isinstance(weights, MambaWeights) else None
    launch(
        _convolve,
        (len(layout.spans), 2 * weights.key_heads + weights.value_heads),
        *(inputs, weights.filters, bias, recent, layout.prompts, layout.spans, out),
        **weights.sizes,
        UNIT_KEYS=isinstance(weights, DeltaWeights),
        TAPS=taps,
        RING=recent.shape[1],
        TILE_TOKENS=SPAN,
        TILE_DIMS=padded(max(weights.key_size, weights.value_size)),
        num_warps=target().warps(512),
        num_stages=1,
    )
    return out


@jit()
def unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + 1e-6)


@jit()
def _convolve(
    inputs: tl.tensor,
    filters: tl.tensor,
    bias: tl.tensor,
    recent: tl.tensor,
    prompts: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    UNIT_KEYS: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first, count, row, _ = read_row(spans, tl.program_id(0))
    row_first, row_count, cell, start = read_row(prompts, row)
    value_head = tl.program_id(1) - 2 * KEY_HEADS
    size = tl.where(value_head < 0, KEY_SIZE, VALUE_SIZE)
    dims = tl.arange(0, TILE_DIMS)[None, :]
    channels = 2 * KEY_HEADS * KEY_SIZE + value_head * size + dims
    index = tl.arange(0, TILE_TOKENS)[:, None]
    inside = (index < count) & (dims < size)
    filters += (TAPS - 1) * CHANNELS + channels
    await_inputs(OVERLAP)

    total = tl.zeros((TILE_TOKENS, TILE_DIMS), tl.float32)
    for back in tl.static_range(TAPS):
        in_row = inside & (index - back >= (row_first - first).to(tl.int32))
        x = tl.load(inputs + first * WIDTH + ((index - back) * WIDTH + channels), in_row, other=0.0)
        total += x.to(tl.float32) * tl.load(filters - back * CHANNELS, dims < size, other=0.0)

    # The one program that reads these channels of the ring also writes them.
    if (first == row_first) & (count > 0):
        ring = recent + cell * RING * CHANNELS + channels
        for age in range(1, TAPS):
            old = tl.load(ring + (start + RING - age) % RING * CHANNELS, dims < size, other=0.0)
            reached = (index + age < TAPS) & (dims < size)
            total += old * tl.load(filters - (index + age) * CHANNELS, reached, other=0.0)
        tl.debug_barrier()
        for token in range(tl.maximum(row_count - RING, 0), row_count):
            new = tl.load(inputs + (first + token) * WIDTH + channels, dims < size)
            tl.store(ring + (start + token) % RING * CHANNELS, new.to(tl.float32), dims < size)

    if bias is not None:
        total += tl.load(bias + channels, dims < size, other=0.0)
    total = activate(total, "silu")
    if UNIT_KEYS and value_head < 0:
        total = unit_length(total)
    tl.store(out + first * CHANNELS + (index * CHANNELS + channels), total, inside)
