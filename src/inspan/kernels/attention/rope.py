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


def rope_and_cache(
    qkv: Tensor, positions: Tensor, slot_mapping: Tensor, rope: Rope, cache: LayerCache
) -> Tensor:
    kv_heads, page_size, head_size = written_shape(rope, cache)
    queries, _ = split_heads(qkv, rope, cache)
    all_heads = queries.shape[1] + 2 * kv_heads
    query_gain, eps, plus_one = rope.query_norm[:3] if rope.query_norm else (None, 0.0, False)
    key_gain = rope.key_norm.weight if rope.key_norm else None
    tile_heads = min(_VALUES_PER_PROGRAM // padded(head_size), padded(all_heads))
    stored: tuple[Tensor | float | None, ...] = (cache.keys, cache.values, None, None)
    if cache.is_fp8:
        stored = (*map(fp8.as_bytes, cache[:2]), 1 / cache.key_scale, 1 / cache.value_scale)
    launch(
        _rope_and_cache,
        (len(qkv), ceil_div(all_heads, tile_heads)),
        *(qkv, positions, slot_mapping, rope.table, rope.query_scales),
        *(rope.axes if positions.dim() > 1 else None, query_gain, key_gain, eps, *stored),
        AXES=positions.numel() // len(qkv),
        PAIRS=rope.table.shape[1] // 2,
        GATED=rope.gated,
        PLUS_ONE=plus_one,
        NORMS_VALUES=rope.norms_values,
        HEADS=queries.shape[1],
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        PAGE_SIZE=page_size,
        TILE_HEADS=tile_heads,
        TILE_HALF=padded(head_size // 2),
    )
    return queries


@jit()
def _rope_and_cache(
    qkv: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    table: tl.tensor,
    query_scales: tl.tensor,
    axes: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    eps: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_factor: tl.tensor,
    value_factor: tl.tensor,
    AXES: tl.constexpr,
    PAIRS: tl.constexpr,
    GATED: tl.constexpr,
    PLUS_ONE: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_SIZE // 2
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    pairs = tl.arange(0, TILE_HALF)[None, :]
    in_head, turns = pairs < HALF, pairs < PAIRS
    dims, apart = pairs, HALF  # of a pair's first value, and from there to its second
    if PAIRS < HALF:  # the values that do not turn are paired too, and get an angle of zero
        dims, apart = tl.where(turns, pairs, pairs + PAIRS), tl.where(turns, PAIRS, HALF - PAIRS)
    inside = in_head & (head < HEADS + 2 * KV_HEADS)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    own_positions = positions + token * AXES
    axis = 0 if axes is None else tl.load(axes + pairs, turns, other=0)
    angles = table + tl.load(own_positions + axis).to(tl.int64) * (2 * PAIRS) + pairs
    cos = tl.load(angles, turns, other=1.0)
    sin = tl.load(angles + PAIRS, turns, other=0.0)
    if query_scales is not None:
        factors = tl.where(is_query, tl.load(query_scales + tl.load(own_positions)), 1.0)
        cos, sin = cos * factors, sin * factors
    place = tl.load(slot_mapping + token).to(tl.int64)
    if query_gain is not None:
        low_gain = tl.where(
            is_query, tl.load(query_gain + dims, in_head), tl.load(key_gain + dims, in_head)
        )
        high_gain = tl.where(
            is_query,
            tl.load(query_gain + apart + dims, in_head),
            tl.load(key_gain + apart + dims, in_head),
        )

    await_inputs(OVERLAP)
    column = head + tl.minimum(head, HEADS) if GATED else head
    source = qkv + (token * ((1 + GATED) * HEADS + 2 * KV_HEADS) + column) * HEAD_SIZE + dims
    raw_low = tl.load(source, inside, other=0.0)
    raw_high = tl.load(source + apart, inside, other=0.0)
    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_SIZE + eps)
        if NORMS_VALUES:
            raw_low, raw_high = low * scale, high * scale
        low *= scale * gain_of(low_gain, PLUS_ONE)
        high *= scale * gain_of(high_gain, PLUS_ONE)
    new_low = low * cos - high * sin
    new_high = high * cos + low * sin

    tl.debug_barrier()  # small tiles are loaded by several threads, and queries change in place
    tl.store(source, new_low, inside & is_query)
    tl.store(source + apart, new_high, inside & is_query)
    kv_head = tl.where(is_value, head - HEADS - KV_HEADS, head - HEADS)
    cell = (place // PAGE_SIZE * KV_HEADS + kv_head) * PAGE_SIZE + place % PAGE_SIZE
    offsets = cell * HEAD_SIZE + dims
    cached = inside & ~is_query & (place >= 0)
    if key_factor is not None:
        BYTES: tl.constexpr = keys.dtype.element_ty
        new_low = narrow(new_low * key_factor, BYTES)
        new_high = narrow(new_high * key_factor, BYTES)
        raw_low = narrow(raw_low.to(tl.float32) * value_factor, BYTES)
        raw_high = narrow(raw_high.to(tl.float32) * value_factor, BYTES)
    tl.store(keys + offsets, new_low, cached & ~is_value)
    tl.store(keys + offsets + apart, new_high, cached & ~is_value)
    tl.store(values + offsets, raw_low, cached & is_value)
    tl.store(values + offsets + apart, raw_high, cached & is_value)
