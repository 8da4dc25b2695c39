"""Rotary position embedding, fused with the per-head norms before it and the cache write after."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels import norm as rms
from inspan.kernels.norm import Norm, gain_of
from inspan.kernels.paged_cache import LayerCache
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, padded, tl

_VALUES_PER_PROGRAM = 2048


class Rope(NamedTuple):
    table: Tensor  # [positions, head size] in float32: cosines, then sines
    query_norm: Norm | None
    key_norm: Norm | None
    query_scales: Tensor | None = None  # [positions] in float32


def reference(
    qkv: Tensor, positions: Tensor, places: Tensor, rope: Rope, cache: LayerCache
) -> Tensor:
    """Cache each token's key and value, and return its queries. `qkv` may be overwritten.

    A place is page × page size + offset in the page, or -1 for a padding token.
    """
    _, kv_heads, page_size, head_size = cache.keys.shape
    heads = qkv.view(len(qkv), -1, head_size)
    queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    cos, sin = rope.table[positions, None].chunk(2, dim=-1)

    def rotate(x: Tensor, norm: Norm | None) -> Tensor:
        low, high = (rms.reference(x, None, norm) if norm else x).chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    real = places >= 0
    pages, offsets = places[real] // page_size, places[real] % page_size
    cache.keys[pages, :, offsets] = rotate(keys, rope.key_norm)[real].to(cache.keys.dtype)
    cache.values[pages, :, offsets] = values[real].to(cache.values.dtype)
    queries = rotate(queries, rope.query_norm)
    if rope.query_scales is not None:
        queries *= rope.query_scales[positions, None, None]
    return queries.to(qkv.dtype)


def rope_and_cache(
    qkv: Tensor, positions: Tensor, places: Tensor, rope: Rope, cache: LayerCache
) -> Tensor:
    _, kv_heads, page_size, head_size = cache.keys.shape
    heads = qkv.view(len(qkv), -1, head_size)
    query_heads = heads.shape[1] - 2 * kv_heads
    query_gain, eps, plus_one = rope.query_norm[:3] if rope.query_norm else (None, 0.0, False)
    key_gain = rope.key_norm.weight if rope.key_norm else None
    tile_heads = min(_VALUES_PER_PROGRAM // padded(head_size), padded(heads.shape[1]))
    launch(
        _rope_and_cache,
        (len(qkv), ceil_div(heads.shape[1], tile_heads)),
        *(qkv, positions, places, rope.table, rope.query_scales, query_gain, key_gain, eps, *cache),
        PLUS_ONE=plus_one,
        HEADS=query_heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        PAGE_SIZE=page_size,
        TILE_HEADS=tile_heads,
        TILE_HALF=padded(head_size // 2),
    )
    return heads[:, :query_heads]


@jit()
def _rope_and_cache(
    qkv: tl.tensor,
    positions: tl.tensor,
    places: tl.tensor,
    table: tl.tensor,
    query_scales: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    eps: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    PLUS_ONE: tl.constexpr,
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
    dims = tl.arange(0, TILE_HALF)[None, :]
    in_head = dims < HALF
    inside = in_head & (head < HEADS + 2 * KV_HEADS)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    angles = table + tl.load(positions + token).to(tl.int64) * HEAD_SIZE + dims
    cos = tl.load(angles, in_head, other=0.0)
    sin = tl.load(angles + HALF, in_head, other=0.0)
    if query_scales is not None:
        factors = tl.where(is_query, tl.load(query_scales + tl.load(positions + token)), 1.0)
        cos, sin = cos * factors, sin * factors
    place = tl.load(places + token).to(tl.int64)
    if query_gain is not None:
        low_gain = tl.where(
            is_query, tl.load(query_gain + dims, in_head), tl.load(key_gain + dims, in_head)
        )
        high_gain = tl.where(
            is_query,
            tl.load(query_gain + HALF + dims, in_head),
            tl.load(key_gain + HALF + dims, in_head),
        )

    await_inputs(OVERLAP)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_SIZE + dims
    raw_low = tl.load(source, inside, other=0.0)
    raw_high = tl.load(source + HALF, inside, other=0.0)
    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_SIZE + eps)
        low *= scale * gain_of(low_gain, PLUS_ONE)
        high *= scale * gain_of(high_gain, PLUS_ONE)
    new_low = low * cos - high * sin
    new_high = high * cos + low * sin

    tl.debug_barrier()  # small tiles are loaded by several threads, and queries change in place
    tl.store(source, new_low, inside & is_query)
    tl.store(source + HALF, new_high, inside & is_query)
    kv_head = tl.where(is_value, head - HEADS - KV_HEADS, head - HEADS)
    cell = (place // PAGE_SIZE * KV_HEADS + kv_head) * PAGE_SIZE + place % PAGE_SIZE
    offsets = cell * HEAD_SIZE + dims
    cached = inside & ~is_query & (place >= 0)
    tl.store(keys + offsets, new_low, cached & ~is_value)
    tl.store(keys + offsets + HALF, new_high, cached & ~is_value)
    tl.store(values + offsets, raw_low, cached & is_value)
    tl.store(values + offsets + HALF, raw_high, cached & is_value)
