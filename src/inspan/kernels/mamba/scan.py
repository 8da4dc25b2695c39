"""Mamba-2's recurrence for rows of many tokens, a chunk at a time.

For each token a head's memory M decays by exp(−rate × step), takes in step × key ⊗ value, and gives
query M + skip × value. Within a chunk that is causal attention without a softmax, so only the
memory between chunks is carried along the row.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels.delta.gates import softplus
from inspan.kernels.delta.recurrent_state import SPAN, StateLayout
from inspan.kernels.mamba.weights import MambaWeights
from inspan.kernels.step import read_row
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, padded, target, tl


class Tile(NamedTuple):
    tokens: int  # of a chunk
    keys: int  # with fewer than a key has, the memory stays in the cache and not in registers
    values: int
    threads: int
    stages: int


def tile_for(value_bytes: int, key_size: int) -> Tile:
    whole = max(padded(key_size), 16)
    if value_bytes == 4:
        return Tile(16, min(whole, 32), 32, 128, 1)
    if target().hopper:
        return Tile(64, whole, 32, 128, 3) if whole <= 128 else Tile(32, whole, 32, 256, 3)
    # On RDNA each warp holds the whole depth of a product's operands, and whole keys would spill.
    return Tile(32, min(whole, 32 if target().rdna else 128), 32, 256, 1)


def reference(mixed: Tensor, steps: Tensor, weights: MambaWeights, memory: Tensor) -> Tensor:
    """One row's [tokens, values], from its convolution `mixed` and its inputs' time steps."""
    groups, key_width = weights.key_heads, weights.key_heads * weights.key_size
    steps = torch.nn.functional.softplus(steps + weights.step_bias)
    # Each as [groups, heads of a group or 1, tokens, size].
    parts = (
        part.unflatten(1, (groups, -1, size)).permute(1, 2, 0, 3).split(SPAN, dim=2)
        for part, size in [
            (mixed[:, :key_width], weights.key_size),
            (mixed[:, key_width : 2 * key_width], weights.key_size),
            (mixed[:, 2 * key_width :], weights.value_size),
            (steps, 1),
            (-weights.log_rates.exp() * steps, 1),
        ]
    )
    memory, skip = memory.unflatten(0, (groups, -1)), weights.skip.view(groups, -1, 1, 1)
    out = []
    for query, key, value, step, log_kept in zip(*parts, strict=True):
        log_left, written = log_kept.cumsum(2), step * value
        left, fade = log_left.exp(), (log_left - log_left.mT).tril().exp().tril()
        out.append(left * (query @ memory) + fade * (query @ key.mT) @ written + skip * value)
        memory.mul_(left[:, :, -1:]).add_(key.mT @ (fade[:, :, -1:].mT * written))
    return torch.cat(out, dim=2).permute(2, 0, 1, 3).flatten(1)


def scan(
    mixed: Tensor,
    inputs: Tensor,
    weights: MambaWeights,
    memory: Tensor,
    layout: StateLayout,
    out: Tensor,
) -> None:
    tile = tile_for(mixed.element_size(), weights.key_size)
    launch(
        _scan_row,
        (ceil_div(weights.value_size, tile.values), weights.value_heads, len(layout.prompts)),
        *(mixed, inputs, weights.log_rates, weights.step_bias, weights.skip),
        *(memory, layout.prompts, out),
        **weights.sizes,
        CHUNK=tile.tokens,
        TILE_KEYS=tile.keys,
        TILE_VALUES=tile.values,
        num_warps=target().warps(tile.threads),
        num_stages=tile.stages,
    )


@jit()
def _scan_row(
    mixed: tl.tensor,
    inputs: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    skips: tl.tensor,
    memories: tl.tensor,
    prompts: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_VALUES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    first, count, cell, _ = read_row(prompts, tl.program_id(2))
    index = tl.arange(0, CHUNK)
    key_dims = tl.arange(0, TILE_KEYS)
    value_dims = tl.program_id(0) * TILE_VALUES + tl.arange(0, TILE_VALUES)[None, :]
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_SIZE
    VALUE_WIDTH: tl.constexpr = VALUE_HEADS * VALUE_SIZE
    group = head // (VALUE_HEADS // KEY_HEADS)
    query_offsets = index[:, None] * CHANNELS + group * KEY_SIZE + key_dims[None, :]
    columns = head * VALUE_SIZE + value_dims
    value_offsets = index[:, None] * CHANNELS + 2 * KEY_WIDTH + columns
    step_offsets = index * WIDTH + (WIDTH - VALUE_HEADS + head)
    memories += (cell * VALUE_HEADS + head) * KEY_SIZE * VALUE_SIZE
    memory_offsets = key_dims[:, None] * VALUE_SIZE + value_dims
    in_head = value_dims < VALUE_SIZE
    rate, bias = tl.exp(tl.load(log_rates + head)), tl.load(step_bias + head)
    skip = tl.load(skips + head)
    await_inputs(OVERLAP)

    HELD: tl.constexpr = TILE_KEYS >= KEY_SIZE
    in_memory = (key_dims[:, None] < KEY_SIZE) & in_head & (count > 0)
    memory = tl.load(memories + memory_offsets, in_memory, other=0.0)
    for done in range(0, count, CHUNK):
        token, real = first + done, index < count - done
        in_values = real[:, None] & in_head
        value = tl.load(mixed + token * CHANNELS + value_offsets, in_values, other=0.0)
        step = tl.load(inputs + token * WIDTH + step_offsets, real, other=0.0).to(tl.float32)
        step = tl.where(real, softplus(step + bias), 0.0)
        log_left = tl.cumsum(-rate * step, 0)
        log_left_at_end = tl.min(log_left)
        lasting = (value * (step * tl.exp(log_left_at_end - log_left))[:, None]).to(value.dtype)

        score = tl.zeros((CHUNK, CHUNK), tl.float32)
        result = tl.zeros((CHUNK, TILE_VALUES), tl.float32)
        for passed in range(0, KEY_SIZE, TILE_KEYS):
            in_keys = real[:, None] & (key_dims[None, :] < KEY_SIZE - passed)
            queries = mixed + token * CHANNELS + passed
            query = tl.load(queries + query_offsets, in_keys, other=0.0)
            key = tl.load(queries + KEY_WIDTH + query_offsets, in_keys, other=0.0)
            part = memories + passed * VALUE_SIZE + memory_offsets
            in_part = (key_dims[:, None] < KEY_SIZE - passed) & in_head
            if not HELD:
                memory = tl.load(part, in_part, other=0.0)
            score = tl.dot(query, tl.trans(key), score, input_precision="ieee")
            result = tl.dot(query, memory.to(key.dtype), result, input_precision="ieee")
            memory *= tl.exp(log_left_at_end)
            memory = tl.dot(tl.trans(key), lasting, memory, input_precision="ieee")
            if not HELD:
                tl.store(part, memory, in_part)
        if not HELD:
            tl.debug_barrier()  # another thread may load what this one has stored

        is_seen = index[:, None] >= index[None, :]
        fade = tl.exp(tl.where(is_seen, log_left[:, None] - log_left[None, :], float("-inf")))
        score = (score * fade * step[None, :]).to(value.dtype)
        result = result * tl.exp(log_left)[:, None] + skip * value.to(tl.float32)
        result = tl.dot(score, value, result, input_precision="ieee")
        outputs = out + token * VALUE_WIDTH
        tl.store(outputs + (index[:, None] * VALUE_WIDTH + columns), result, in_values)
    if HELD:
        tl.store(memories + memory_offsets, memory, in_memory)
