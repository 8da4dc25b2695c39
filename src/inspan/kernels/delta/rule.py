"""The gated delta rule for rows of many tokens, a chunk at a time.

For each token a head's memory M decays, takes in write × key ⊗ (value − key M), and gives query M.
Within a chunk, what each token takes in depends linearly on what those before it took. That system
does not involve M, so `chunk_systems` solves it for all chunks at once, and the pass along the
row is left with matrix products alone.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels.delta import gates
from inspan.kernels.delta.chunk_systems import solve_chunks
from inspan.kernels.delta.recurrent_state import SPAN, StateLayout
from inspan.kernels.delta.weights import DeltaWeights
from inspan.kernels.step import read_row
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, padded, target, tl


class Tile(NamedTuple):
    tokens: int  # of a chunk, which must divide SPAN
    values: int
    threads: int
    stages: int


def tile_for(value_bytes: int) -> Tile:
    """Run a new tile on the card: for Hopper, ptxas 12.8 makes wrong code of (64, 16, 128, 1)."""
    if value_bytes == 4:
        return Tile(16, 16, 256, 1)
    return Tile(64, 32, 128, 3) if target().hopper else Tile(32, 32, 256, 1)


def replay_reference(records: Tensor, memory: Tensor) -> None:
    _, key_size, value_size = memory.shape
    for record in records.unbind(1):
        key, update, decay = record[:, : key_size + value_size + 1].split(
            [key_size, value_size, 1], 1
        )
        memory.mul_(decay[:, None]).baddbmm_(key[:, :, None], update[:, None])


def reference(
    mixed: Tensor,
    inputs: Tensor,
    weights: DeltaWeights,
    memory: Tensor,
    records: Tensor | None = None,
) -> Tensor:
    """One row's [tokens, value heads, value size] in float32, from its convolution `mixed`.

    With `records` the tokens are drafts, a chunk at most, which go there and not into the memory.
    """
    heads, key_width = weights.value_heads, weights.key_heads * weights.key_size
    queries, keys = (
        part.unflatten(1, (weights.key_heads, -1)).repeat_interleave(heads // weights.key_heads, 1)
        for part in mixed[:, : 2 * key_width].chunk(2, dim=1)
    )
    values = mixed[:, 2 * key_width :].unflatten(1, (heads, -1))
    parts = queries, keys, values, *(gate[:, :, None] for gate in gates.reference(inputs, weights))
    chunks = zip(*(part.transpose(0, 1).split(SPAN, dim=1) for part in parts), strict=True)
    out = []
    for query, key, value, write, log_kept in chunks:
        log_left = log_kept.cumsum(1)
        left, fade = log_left.exp(), (log_left - log_left.mT).tril().exp().tril()
        taken = torch.linalg.solve_triangular(
            write * fade * (key @ key.mT),
            write * (value - left * (key @ memory)),
            upper=False,
            unitriangular=True,
        )
        out.append(left * (query @ memory) + fade * (query @ key.mT) @ taken)
        if records is None:
            memory.mul_(left[:, -1:]).baddbmm_(key.mT * fade[:, -1:], taken)
        else:
            written = torch.cat([key, taken, log_kept.exp()], dim=2)
            records[:, : written.shape[1], : written.shape[2]] = written
    return torch.cat(out, dim=1).transpose(0, 1)


def apply_rule(
    mixed: Tensor,
    inputs: Tensor,
    weights: DeltaWeights,
    memory: Tensor,
    layout: StateLayout,
    out: Tensor,
) -> None:
    tile = tile_for(mixed.element_size())
    systems = solve_chunks(mixed, inputs, weights, layout, tile.tokens, tile.threads)
    launch(
        _pass_along_row,
        (ceil_div(weights.value_size, tile.values), weights.value_heads, len(layout.prompts)),
        *(mixed, *systems, memory, layout.prompts, out),
        **weights.sizes,
        CHUNK=tile.tokens,
        TILE_KEYS=max(padded(weights.key_size), 16),
        TILE_VALUES=tile.values,
        num_warps=target().warps(tile.threads),
        num_stages=tile.stages,
    )


@jit()
def _pass_along_row(
    mixed: tl.tensor,
    solutions: tl.tensor,
    scores: tl.tensor,
    logs_left: tl.tensor,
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
    key_head = head // (VALUE_HEADS // KEY_HEADS)
    query_offsets = index[:, None] * CHANNELS + key_head * KEY_SIZE + key_dims[None, :]
    value_offsets = index[:, None] * CHANNELS + 2 * KEY_WIDTH + head * VALUE_SIZE + value_dims
    head_offsets = index * VALUE_HEADS + head
    pair_offsets = head_offsets[:, None] * CHUNK + index[None, :]
    memories += (cell * VALUE_HEADS + head) * KEY_SIZE * VALUE_SIZE
    memory_offsets = key_dims[:, None] * VALUE_SIZE + value_dims
    in_memory = (key_dims[:, None] < KEY_SIZE) & (value_dims < VALUE_SIZE) & (count > 0)
    await_inputs(OVERLAP)

    memory = tl.load(memories + memory_offsets, in_memory, other=0.0)
    for done in range(0, count, CHUNK):
        token, real = first + done, index < count - done
        in_keys = real[:, None] & (key_dims[None, :] < KEY_SIZE)
        in_values = real[:, None] & (value_dims < VALUE_SIZE)
        query = tl.load(mixed + token * CHANNELS + query_offsets, in_keys, other=0.0)
        key = tl.load(mixed + token * CHANNELS + KEY_WIDTH + query_offsets, in_keys, other=0.0)
        value = tl.load(mixed + token * CHANNELS + value_offsets, in_values, other=0.0)
        pairs = token * VALUE_HEADS * CHUNK + pair_offsets
        solution = tl.load(solutions + pairs, real[:, None], other=0.0)
        score = tl.load(scores + pairs, real[:, None], other=0.0)
        log_left = tl.load(logs_left + token * VALUE_HEADS + head_offsets, real, other=0.0)
        last = token + tl.minimum(count - done, CHUNK) - 1
        log_left_at_end = tl.load(logs_left + last * VALUE_HEADS + head)

        left, rounded = tl.exp(log_left)[:, None], memory.to(key.dtype)
        missed = value.to(tl.float32) - left * tl.dot(key, rounded, input_precision="ieee")
        taken = tl.dot(solution, missed.to(key.dtype), input_precision="ieee")
        result = left * tl.dot(query, rounded, input_precision="ieee")
        result = tl.dot(score, taken.to(key.dtype), result, input_precision="ieee")
        outputs = out + token * VALUE_HEADS * VALUE_SIZE
        tl.store(outputs + (head_offsets[:, None] * VALUE_SIZE + value_dims), result, in_values)
        lasting = (taken * tl.exp(log_left_at_end - log_left)[:, None]).to(key.dtype)
        memory *= tl.exp(log_left_at_end)
        memory = tl.dot(tl.trans(key), lasting, memory, input_precision="ieee")
    tl.store(memories + memory_offsets, memory, in_memory)
