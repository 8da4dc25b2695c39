"""Mamba-2's convolution and recurrence for decoding rows, in one launch. See mixer.reference."""

from __future__ import annotations

from torch import Tensor

from inspan.kernels.delta.gates import softplus
from inspan.kernels.delta.recurrent_state import StateLayout
from inspan.kernels.linear.activation import activate
from inspan.kernels.mamba.weights import MambaState, MambaWeights
from inspan.kernels.step import read_row
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, padded, target, tl

_TILE_VALUES = 32


def decode(
    inputs: Tensor, weights: MambaWeights, state: MambaState, layout: StateLayout, out: Tensor
) -> None:
    taps, ring, keys = len(weights.filters), state.recent.shape[1], padded(weights.key_size)
    launch(
        _decode_row,
        (ceil_div(weights.value_size, _TILE_VALUES), weights.value_heads, len(layout.decoding)),
        *(inputs, weights.filters, weights.filter_bias),
        *(weights.log_rates, weights.step_bias, weights.skip),
        *(*state, layout.decoding, layout.kept if ring > taps else None, out),
        **weights.sizes,
        TAPS=taps,
        RING=ring,
        TILE_KEYS=keys,
        TILE_VALUES=_TILE_VALUES,
        num_warps=target().warps(max(keys, 128)),  # a thread for each key's channel
        num_stages=1,
    )


@jit()
def _convolve_token(
    sources: tl.tensor,
    index: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tensor:
    """The result, and the token's own input. A draft of the last step has a negative `index`."""
    inputs, filters, filter_bias, ring, place = sources
    total = tl.load(filter_bias + channels, inside, other=0.0)
    for tap in tl.static_range(TAPS):
        seen = index + (tap + 1 - TAPS)
        row = ring + (place + seen) % RING * CHANNELS
        x = tl.load(inputs + seen * WIDTH + channels, inside & (seen >= 0), other=0.0)
        x = x.to(tl.float32) + tl.load(row + channels, inside & (seen < 0), other=0.0)
        total += x * tl.load(filters + tap * CHANNELS + channels, inside, other=0.0)
    return activate(total, "silu"), x


@jit()
def _decode_row(
    inputs: tl.tensor,
    filters: tl.tensor,
    filter_bias: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    skips: tl.tensor,
    recent: tl.tensor,
    memories: tl.tensor,
    recent_steps: tl.tensor,
    rows: tl.tensor,
    rows_kept: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_VALUES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    first, count, cell, position = read_row(rows, tl.program_id(2))
    key_dims = tl.arange(0, TILE_KEYS)
    value_dims = tl.program_id(0) * TILE_VALUES + tl.arange(0, TILE_VALUES)
    in_keys, in_values = key_dims < KEY_SIZE, value_dims < VALUE_SIZE
    queries = head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + key_dims
    keys = KEY_HEADS * KEY_SIZE + queries
    columns = head * VALUE_SIZE + value_dims
    values = 2 * KEY_HEADS * KEY_SIZE + columns
    leads_head = tl.program_id(0) == 0
    leads_group = leads_head & (head % (VALUE_HEADS // KEY_HEADS) == 0)
    inputs += first * WIDTH
    out += first * VALUE_HEADS * VALUE_SIZE
    ring, place = recent + cell * RING * CHANNELS, (position % RING + RING).to(tl.int32)
    recent_steps += cell * RING * VALUE_HEADS + head
    memories += (cell * VALUE_HEADS + head) * KEY_SIZE * VALUE_SIZE
    memory_offsets = key_dims[:, None] * VALUE_SIZE + value_dims[None, :]
    in_memory = in_keys[:, None] & in_values[None, :]
    rate, bias = tl.exp(tl.load(log_rates + head)), tl.load(step_bias + head)
    skip = tl.load(skips + head)
    start, stop = 0, 1
    if rows_kept is not None:
        start, stop = -tl.load(rows_kept + tl.program_id(2)), count.to(tl.int32)
    await_inputs(OVERLAP)
    if count == 0:
        return

    memory = tl.load(memories + memory_offsets, in_memory, other=0.0)
    sources = inputs, filters, filter_bias, ring, place
    for index in range(start, stop):
        earlier = recent_steps + (place + index) % RING * VALUE_HEADS
        own = tl.load(inputs + (index + 1) * WIDTH - VALUE_HEADS + head, index >= 0, other=0.0)
        own = own.to(tl.float32) + tl.load(earlier, index < 0, other=0.0)
        query, new_query = _convolve_token(
            sources, index, queries, in_keys, CHANNELS, WIDTH, TAPS, RING
        )
        key, new_key = _convolve_token(sources, index, keys, in_keys, CHANNELS, WIDTH, TAPS, RING)
        value, new_value = _convolve_token(
            sources, index, values, in_values, CHANNELS, WIDTH, TAPS, RING
        )
        step = softplus(own + bias)
        memory = memory * tl.exp(-rate * step) + key[:, None] * (step * value)[None, :]
        if index == 0:
            tl.store(memories + memory_offsets, memory, in_memory)
        if index >= 0:
            result = tl.sum(query[:, None] * memory, 0) + skip * value
            tl.store(out + index * VALUE_HEADS * VALUE_SIZE + columns, result, in_values)
            newest = ring + (place + index) % RING * CHANNELS
            tl.store(newest + queries, new_query, in_keys & leads_group)
            tl.store(newest + keys, new_key, in_keys & leads_group)
            tl.store(newest + values, new_value, in_values)
            tl.store(earlier, own, leads_head & (index > 0))
