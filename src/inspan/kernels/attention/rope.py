"""Rotary position embedding, fused with the per-head norms before it and the cache write after."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels import fp8
from inspan.kernels import norm as rms
from inspan.kernels.attention.paged_cache import LayerCache
from inspan.kernels.fp8 import narrow
from inspan.kernels.norm import Norm, gain_of
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, padded, tl

_VALUES_PER_PROGRAM = 2048


class Rope(NamedTuple):
    # [positions, width] in float32: cosines, then sines. So much of each head turns.
    table: Tensor
    query_norm: Norm | None
    key_norm: Norm | None
    query_scales: Tensor | None = None  # [positions] in float32
    axes: Tensor | None = None  # [width / 2] in int32: which of a token's positions a pair follows
    gated: bool = False  # whether each query is followed by a gate, which is left alone
    norms_values: bool = False  # as it does the keys, but without a gain
    queries_only: bool = False  # whether no keys and values follow them, so that nothing is cached


def written_shape(rope: Rope, cache: LayerCache) -> tuple[int, int, int]:
    """The KV heads that each token brings, the size of a page, and that of a head."""
    _, kv_heads, page_size, head_size = cache.keys.shape
    return 0 if rope.queries_only else kv_heads, page_size, head_size


def split_heads(qkv: Tensor, rope: Rope, cache: LayerCache) -> tuple[Tensor, Tensor | None]:
    """Views of the queries and of their gates, each [tokens, heads, head size]."""
    kv_heads, _, head_size = written_shape(rope, cache)
    heads = qkv.view(len(qkv), -1, head_size)[:, : -2 * kv_heads or None]
    return (heads[:, ::2], heads[:, 1::2]) if rope.gated else (heads, None)


def reference(
    qkv: Tensor, positions: Tensor, slot_mapping: Tensor, rope: Rope, cache: LayerCache
) -> Tensor:
    """Cache each token's key and value, and return its queries. `qkv` may be overwritten.

    `slot_mapping` is an AttentionLayout's. `positions` is [tokens], or [tokens, axes] for a rope
    that has axes.
    """
    _, kv_heads, page_size, head_size = cache.keys.shape
    queries, _ = split_heads(qkv, rope, cache)
    if positions.dim() == 1:
        angles = rope.table[positions]
    else:
        assert rope.axes is not None
        angles = rope.table.gather(0, positions[:, rope.axes.repeat(2)].long())
        positions = positions[:, 0]
    cos, sin = angles[:, None].chunk(2, dim=-1)
    pairs = cos.shape[-1]

    def rotate(x: Tensor, norm: Norm | None) -> Tensor:
        x = rms.reference(x, None, norm) if norm else x
        low, high, still = x.split([pairs, pairs, head_size - 2 * pairs], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, still], dim=-1)

    def write(part: Tensor, x: Tensor, scale: float) -> None:
        if cache.is_fp8:  # as bytes, since not every build of PyTorch indexes fp8
            x = fp8.as_bytes(fp8.reference(x.float() * (1 / scale), part.dtype))
            part = fp8.as_bytes(part)
        part[pages, :, offsets] = x[real].to(part.dtype)

    if not rope.queries_only:
        keys, values = qkv.view(len(qkv), -1, head_size)[:, -2 * kv_heads :].chunk(2, dim=1)
        if rope.norms_values and rope.key_norm:
            values = rms.reference(values, None, Norm(values.new_ones(1), rope.key_norm.eps))
        real = slot_mapping >= 0
        pages, offsets = slot_mapping[real] // page_size, slot_mapping[real] % page_size
        write(cache.keys, rotate(keys, rope.key_norm), cache.key_scale)
        write(cache.values, values, cache.value_scale)
    queries = rotate(queries, rope.query_norm)
    if rope.query_scales is not None:
        queries *= rope.query_scales[positions, None, None]
    return queries.to(qkv.dtype)


class RopeForm(NamedTuple):
    """What the kernels are compiled for."""

    pairs: int
    axes: int
    plus_one: bool
    norms_values: bool


def rope_operands(
    rope: Rope, positions: Tensor, slot_mapping: Tensor
) -> tuple[tuple[Tensor | float | None, ...], RopeForm]:
    query_gain, eps, plus_one = rope.query_norm[:3] if rope.query_norm else (None, 0.0, False)
    gains = query_gain, rope.key_norm.weight if rope.key_norm else None, eps
    axes = rope.axes if positions.dim() > 1 else None
    form = RopeForm(rope.table.shape[1] // 2, positions[0].numel(), plus_one, rope.norms_values)
    return (slot_mapping, positions, axes, rope.table, rope.query_scales, *gains), form


def rope_and_cache(
    qkv: Tensor, positions: Tensor, slot_mapping: Tensor, rope: Rope, cache: LayerCache
) -> Tensor:
    kv_heads, page_size, head_size = written_shape(rope, cache)
    queries, _ = split_heads(qkv, rope, cache)
    all_heads = queries.shape[1] + 2 * kv_heads
    tile_heads = min(_VALUES_PER_PROGRAM // padded(head_size), padded(all_heads))
    stored: tuple[Tensor | float | None, ...] = (cache.keys, cache.values, None, None)
    if cache.is_fp8:
        stored = (*map(fp8.as_bytes, cache[:2]), 1 / cache.key_scale, 1 / cache.value_scale)
    launch(
        _rope_and_cache,
        (len(qkv), ceil_div(all_heads, tile_heads)),
        *(qkv, *stored, *rope_operands(rope, positions, slot_mapping)),
        GATED=rope.gated,
        HEADS=queries.shape[1],
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        PAGE_SIZE=page_size,
        TILE_HEADS=tile_heads,
        TILE_DIMS=padded(head_size),
    )
    return queries


@jit()
def read_turn(
    rope: tl.tensor, token: tl.tensor, dims: tl.tensor, SIZE: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """All that `turned` needs of one token, which a kernel may read before it awaits its inputs."""
    _, positions, axes, table, query_scales, query_gain, key_gain, eps = rope
    PAIRS: tl.constexpr = FORM.pairs
    is_first, turns = dims < PAIRS, dims < 2 * PAIRS
    pairs = tl.where(is_first, dims, dims - PAIRS)
    partners = tl.where(is_first, dims + PAIRS, dims - PAIRS)
    positions += token * FORM.axes
    axis = 0 if axes is None else tl.load(axes + pairs, turns, other=0)
    angles = table + tl.load(positions + axis).to(tl.int64) * (2 * PAIRS) + pairs
    cos = tl.load(angles, turns, other=1.0)
    sin = tl.load(angles + PAIRS, turns, other=0.0) * tl.where(is_first, -1.0, 1.0)
    factor = 1.0 if query_scales is None else tl.load(query_scales + tl.load(positions))
    for_queries, for_keys = (cos * factor, sin * factor), (cos, sin)
    if query_gain is not None:
        for_queries = _with_gain(for_queries, query_gain, dims, partners, SIZE, FORM)
        for_keys = _with_gain(for_keys, key_gain, dims, partners, SIZE, FORM)
    return dims, partners, turns, for_queries, for_keys, eps


@jit()
def _with_gain(
    factors: tl.tensor,
    gain: tl.tensor,
    dims: tl.tensor,
    partners: tl.tensor,
    SIZE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    own = gain_of(tl.load(gain + dims, dims < SIZE, other=0.0), FORM.plus_one)
    other = gain_of(tl.load(gain + partners, dims < SIZE, other=0.0), FORM.plus_one)
    return factors[0] * own, factors[1] * other


@jit()
def turned(
    heads: tl.tensor,
    real: tl.tensor,
    is_query: tl.tensor,
    is_value: tl.tensor,
    turn: tl.tensor,
    NORMS: tl.constexpr,
    SIZE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """In float32. The first four are columns, and `heads` points to each one's first value."""
    dims, partners, turns, for_queries, for_keys, eps = turn
    own = tl.load(heads + dims, real & (dims < SIZE), other=0.0).to(tl.float32)
    other = tl.load(heads + partners, real & turns, other=0.0).to(tl.float32)
    result = own * tl.where(is_query, for_queries[0], for_keys[0])
    result += other * tl.where(is_query, for_queries[1], for_keys[1])
    if NORMS:
        scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + eps)
        result *= scale
        if FORM.norms_values:
            own *= scale
    return tl.where(is_value, own, result)


@jit()
def cell_of(
    place: tl.tensor, kv_head: tl.tensor, KV_HEADS: tl.constexpr, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    return (place.to(tl.int64) // PAGE_SIZE * KV_HEADS + kv_head) * PAGE_SIZE + place % PAGE_SIZE


@jit()
def _rope_and_cache(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_factor: tl.tensor,
    value_factor: tl.tensor,
    rope: tl.tensor,
    FORM: tl.constexpr,
    GATED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    dims = tl.arange(0, TILE_DIMS)[None, :]
    real, is_query, is_value = head < HEADS + 2 * KV_HEADS, head < HEADS, head >= HEADS + KV_HEADS
    turn, place = read_turn(rope, token, dims, HEAD_SIZE, FORM), tl.load(rope[0] + token)
    await_inputs(OVERLAP)
    column = head + tl.minimum(head, HEADS) if GATED else head
    heads = qkv + (token * ((1 + GATED) * HEADS + 2 * KV_HEADS) + column) * HEAD_SIZE
    result = turned(heads, real, is_query, is_value, turn, rope[5] is not None, HEAD_SIZE, FORM)

    tl.debug_barrier()  # a value is loaded by several threads, and queries change in place
    inside = real & (dims < HEAD_SIZE)
    tl.store(heads + dims, result, inside & is_query)
    kv_head = tl.where(is_value, head - HEADS - KV_HEADS, head - HEADS)
    offsets = cell_of(place, kv_head, KV_HEADS, PAGE_SIZE) * HEAD_SIZE + dims
    cached = inside & ~is_query & (place >= 0)
    if key_factor is not None:
        result *= tl.where(is_value, value_factor, key_factor)
        result = narrow(result, keys.dtype.element_ty)
    tl.store(keys + offsets, result, cached & ~is_value)
    tl.store(values + offsets, result, cached & is_value)
