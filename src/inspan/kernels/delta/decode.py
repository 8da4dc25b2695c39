"""The whole delta net for decoding rows, in one launch. See net.reference."""

from __future__ import annotations

import torch
from torch import Tensor

from inspan.kernels.delta.convolution import unit_length
from inspan.kernels.delta.drafts import replay, run_staged, stage_tokens
from inspan.kernels.delta.gated_norm import gated
from inspan.kernels.delta.gates import read_gates
from inspan.kernels.delta.recurrent_state import LayerState, StateLayout
from inspan.kernels.delta.weights import DeltaWeights
from inspan.kernels.linear.activation import activate
from inspan.kernels.step import read_row
from inspan.kernels.toolchain import await_inputs, jit, launch, padded, target, tl


def decode(
    inputs: Tensor, weights: DeltaWeights, state: LayerState, layout: StateLayout, out: Tensor
) -> None:
    taps, record = len(weights.filters), state.records.shape[3]
    stage_width = weights.key_size + 2 * record
    records = kept = stage = None
    if state.drafts:
        records, kept = state.records, layout.kept
        shape = len(layout.decoding), weights.value_heads, 1 + state.drafts
        stage = inputs.new_empty(*shape, stage_width, dtype=torch.float32)
    launch(
        _decode_row,
        (weights.value_heads, len(layout.decoding)),
        *(inputs, weights.filters, weights.log_rates, weights.decay_bias, weights.gain),
        *(
            state.recent,
            state.memory,
            records,
            stage,
            layout.decoding,
            kept,
            out,
            weights.output_eps,
        ),
        **weights.sizes,
        SIGMOID=weights.sigmoid_gate,
        TAPS=taps,
        DRAFTS=state.drafts,
        RECORD=record,
        STAGE=stage_width,
        TILE_TOKENS=max(padded(1 + state.drafts), 8),
        # With fewer rows it gets another layout, to which Triton converts the whole memory.
        TILE_TAPS=max(padded(taps), 8),
        TILE_KEYS=padded(weights.key_size),
        TILE_VALUES=padded(weights.value_size),
        num_warps=target().warps(256),
        **({"maxnreg": 128} if target().hopper else {}),  # so that a processor holds two programs
    )


@jit()
def _convolve_token(
    sources: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
    TILE_TAPS: tl.constexpr,
) -> tl.tensor:
    """The result, and the token's own input."""
    inputs, filters, ring, position = sources
    newest = tl.load(inputs + channels, inside, other=0.0).to(tl.float32)
    taps, channels, inside = tl.arange(0, TILE_TAPS)[:, None], channels[None, :], inside[None, :]
    places = (position + (RING - TAPS + 1) + taps) % RING
    older = tl.load(ring + places * CHANNELS + channels, inside & (taps < TAPS - 1), other=0.0)
    weight = tl.load(filters + taps * CHANNELS + channels, inside & (taps < TAPS), other=0.0)
    total = tl.sum(tl.where(taps < TAPS - 1, older, newest[None, :]) * weight, 0)
    return activate(total, "silu"), newest


@jit()
def _decode_row(
    inputs: tl.tensor,
    filters: tl.tensor,
    log_rates: tl.tensor,
    decay_bias: tl.tensor,
    gain: tl.tensor,
    recent: tl.tensor,
    memories: tl.tensor,
    records: tl.tensor,
    stage: tl.tensor,
    rows: tl.tensor,
    rows_kept: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    SIGMOID: tl.constexpr,
    DRAFTS: tl.constexpr,
    RECORD: tl.constexpr,
    STAGE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_TAPS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_VALUES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    RING: tl.constexpr = TAPS + DRAFTS
    head = tl.program_id(0)
    token, count, cell, position = read_row(rows, tl.program_id(1))
    key_dims, value_dims = tl.arange(0, TILE_KEYS), tl.arange(0, TILE_VALUES)
    in_keys, in_values = key_dims < KEY_SIZE, value_dims < VALUE_SIZE
    queries = head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + key_dims
    keys = KEY_HEADS * KEY_SIZE + queries
    columns = head * VALUE_SIZE + value_dims
    values = 2 * KEY_HEADS * KEY_SIZE + columns
    inputs += token * WIDTH
    ring = recent + cell * RING * CHANNELS
    # With a range that the drafts' loops use too, LLVM gives each row an address, and that spills.
    SHIFT: tl.constexpr = TILE_KEYS if DRAFTS else 0
    memories += ((cell * VALUE_HEADS + head) * KEY_SIZE - SHIFT) * VALUE_SIZE
    memories += tl.arange(SHIFT, SHIFT + TILE_KEYS)[:, None] * VALUE_SIZE + value_dims[None, :]
    in_memory = in_keys[:, None] & in_values[None, :]
    gains = tl.load(gain + value_dims, in_values, other=0.0)
    kept = tl.load(rows_kept + tl.program_id(1)) if DRAFTS else 0
    await_inputs(OVERLAP)
    if count == 0:
        return

    if DRAFTS and (count > 1) | (kept > 0):
        records += (cell * VALUE_HEADS + head) * DRAFTS * RECORD
        stage += (tl.program_id(1) * VALUE_HEADS + head) * (1 + DRAFTS) * STAGE
        index = tl.arange(0, TILE_TOKENS)[:, None]
        ends, real = inputs + (index + 1) * WIDTH, index < count
        gates = read_gates(ends, real, log_rates, decay_bias, head, VALUE_HEADS)
        stage_tokens(
            (inputs, filters, ring, position, count), (queries, keys, values), gates, stage,
            KEY_SIZE, VALUE_SIZE, CHANNELS, WIDTH, TAPS, RING, STAGE,
        )  # fmt: skip
        inside, places = real & in_values[None, :], columns[None, :]
        gating = tl.load(inputs + CHANNELS + (index * WIDTH + places), inside, other=0.0)
        held = tl.load(memories, in_memory, other=0.0)
        held = replay(held, records, kept, stage, KEY_SIZE, VALUE_SIZE, RECORD, STAGE, TILE_TOKENS)
        results = run_staged(
            held, memories, records, count, stage, KEY_SIZE, VALUE_SIZE, RECORD, STAGE, TILE_TOKENS
        )
        results = gated(results, gating, gains[None, :], eps, VALUE_SIZE, SIGMOID)
        tl.store(out + (token + index) * VALUE_HEADS * VALUE_SIZE + places, results, inside)
        return

    # Nothing is stored until the end, so that all the loads can be under way together.
    memory = tl.load(memories, in_memory, other=0.0)
    output_gates = tl.load(inputs + CHANNELS + columns, in_values, other=0.0)
    write, log_kept = read_gates(
        inputs + WIDTH, count > 0, log_rates, decay_bias, head, VALUE_HEADS
    )
    sources = (inputs, filters, ring, position)
    query, new_query = _convolve_token(sources, queries, in_keys, CHANNELS, TAPS, RING, TILE_TAPS)
    key, new_key = _convolve_token(sources, keys, in_keys, CHANNELS, TAPS, RING, TILE_TAPS)
    value, new_value = _convolve_token(sources, values, in_values, CHANNELS, TAPS, RING, TILE_TAPS)
    query, key = unit_length(query)[:, None], unit_length(key)[:, None]

    memory *= tl.exp(log_kept)
    memory += key * (write * (value - tl.sum(memory * key, 0)))[None, :]
    result = gated(tl.sum(memory * query, 0), output_gates, gains, eps, VALUE_SIZE, SIGMOID)

    tl.store(memories, memory, in_memory)
    tl.store(out + token * VALUE_HEADS * VALUE_SIZE + columns, result, value_dims < VALUE_SIZE)
    ring += position % RING * CHANNELS
    tl.store(ring + queries, new_query, in_keys)  # a key head's value heads all store the same
    tl.store(ring + keys, new_key, in_keys)
    tl.store(ring + values, new_value, in_values)
