"""The part of the delta rule that needs no memory, for all chunks at once. See rule.reference."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels.delta.gates import read_gates
from inspan.kernels.delta.recurrent_state import SPAN, StateLayout
from inspan.kernels.delta.weights import DeltaWeights
from inspan.kernels.step import read_row
from inspan.kernels.toolchain import await_inputs, jit, launch, padded, target, tl


class ChunkSystems(NamedTuple):
    """For each token and value head. The first two have a weight for each token of its chunk."""

    solutions: Tensor  # from what the memory missed of each value, to what this token writes
    scores: Tensor  # from what each token writes, to this token's output
    logs_left: Tensor  # how much is left of the memory that the chunk began with


def solve_chunks(
    mixed: Tensor,
    inputs: Tensor,
    weights: DeltaWeights,
    layout: StateLayout,
    chunk: int,
    threads: int,
) -> ChunkSystems:
    shape = len(mixed), weights.value_heads
    systems = ChunkSystems(
        mixed.new_empty(*shape, chunk),
        mixed.new_empty(*shape, chunk),
        mixed.new_empty(shape, dtype=torch.float32),
    )
    launch(
        _solve_chunk,
        (weights.value_heads, len(layout.spans), SPAN // chunk),
        *(mixed, inputs, weights.log_rates, weights.decay_bias, layout.spans, *systems),
        **weights.sizes,
        CHUNK=chunk,
        DOUBLINGS=chunk.bit_length() - 1,
        TILE_KEYS=max(padded(weights.key_size), 16),
        num_warps=target().warps(threads),
        num_stages=1,
    )
    return systems


@jit()
def _invert(lower: tl.tensor, DOUBLINGS: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    """(I + lower)⁻¹, from that of the diagonal's blocks, whose size doubles each time.

    A power series would take as many products, but its terms grow huge where keys repeat. Here no
    entry passes one, so float16 holds them, with three bits more than bfloat16.
    """
    index = tl.arange(0, lower.shape[0])
    apart = index[:, None] ^ index[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    if not EXACT:
        inverse, lower = inverse.to(tl.float16), lower.to(tl.float16)
    for doubling in range(1, DOUBLINGS):
        between = tl.where(apart >> doubling == 1, lower, tl.zeros_like(lower))
        half = tl.dot(inverse, between, input_precision="ieee").to(lower.dtype)
        inverse -= tl.dot(half, inverse, input_precision="ieee").to(lower.dtype)
    return inverse.to(tl.float32)


@jit()
def _solve_chunk(
    mixed: tl.tensor,
    inputs: tl.tensor,
    log_rates: tl.tensor,
    decay_bias: tl.tensor,
    spans: tl.tensor,
    solutions: tl.tensor,
    scores: tl.tensor,
    logs_left: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    DOUBLINGS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head, skipped = tl.program_id(0), tl.program_id(2) * CHUNK
    first, count, _, _ = read_row(spans, tl.program_id(1))
    await_inputs(OVERLAP)
    if skipped >= count:
        return

    index = tl.arange(0, CHUNK)
    tokens, real = first + skipped + index, skipped + index < count
    ends = inputs + (tokens + 1) * WIDTH
    write, log_kept = read_gates(ends, real, log_rates, decay_bias, head, VALUE_HEADS)
    log_left = tl.cumsum(log_kept, 0)
    tl.store(logs_left + tokens * VALUE_HEADS + head, log_left, real)
    later, earlier = index[:, None], index[None, :]
    fade = tl.exp(tl.where(later >= earlier, log_left[:, None] - log_left[None, :], float("-inf")))

    dims = tl.arange(0, TILE_KEYS)[None, :]
    inside = real[:, None] & (dims < KEY_SIZE)
    queries = mixed + tokens[:, None] * CHANNELS + head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE
    query = tl.load(queries + dims, inside, other=0.0)
    key = tl.load(queries + KEY_HEADS * KEY_SIZE + dims, inside, other=0.0)
    pairs = (tokens[:, None] * VALUE_HEADS + head) * CHUNK + earlier
    score = fade * tl.dot(query, tl.trans(key), input_precision="ieee")
    tl.store(scores + pairs, score, real[:, None])
    overlap = write[:, None] * fade * tl.dot(key, tl.trans(key), input_precision="ieee")
    inverse = _invert(tl.where(later > earlier, overlap, 0.0), DOUBLINGS, key.dtype == tl.float32)
    tl.store(solutions + pairs, inverse * write[None, :], real[:, None])
