"""The steps that both attention kernels share."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from inspan.kernels.attention.paged_cache import LayerCache
from inspan.kernels.fp8 import for_reading, widen
from inspan.kernels.toolchain import jit, target, tl


def score_scale(head_size: int) -> float:
    """Scores are kept in base two, which the hardware raises directly."""
    return math.log2(math.e) / math.sqrt(head_size)


def head_slices(queries: int, head_size: int, threads: int) -> int:
    """RDNA's warps can neither share out so few queries nor each hold all, so they cut the head."""
    return target().warps(threads) if target().rdna and queries == 16 and head_size > 128 else 1


def cache_arguments(cache: LayerCache) -> tuple[Tensor, Tensor, float | None, float | None]:
    """Keys, values and their scales, which only the kernels for fp8 are compiled with."""
    if not cache.is_fp8:
        return cache.keys, cache.values, None, None
    return for_reading(cache.keys), for_reading(cache.values), cache.key_scale, cache.value_scale


def product_dtype(queries: Tensor, cache: LayerCache) -> torch.dtype:
    """From fp8, float16 takes far less work to reach than bfloat16."""
    return torch.float16 if cache.is_fp8 and queries.dtype is torch.bfloat16 else queries.dtype


@jit()
def attend_to_tile(
    query: tl.tensor,
    state: tl.tensor,
    cache: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    visible_ends: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    CAP: tl.constexpr,
    MASKED: tl.constexpr,
    SLICES: tl.constexpr = 1,
    begin: tl.tensor = None,
    visible_begins: tl.tensor = None,
    pages: tl.tensor = None,
) -> tl.tensor:
    """Fold the keys from position `start` into (weighted values, top score, total weight).

    With MASKED, nothing from `end` on is read, and query i sees only keys below visible_ends[i].
    A window also bounds them from below, with `begin` and `visible_begins`.
    `pages` has each key's, if the caller has looked them up.
    """
    tile = load_tile(
        cache, start, end, begin, KV_HEADS, HEAD_SIZE, PAGE_SIZE, TILE_KEYS, query.shape[1], MASKED,
        pages,
    )  # fmt: skip
    return fold_tile(
        query, state, tile, start, scale, CAP, SLICES,
        visible_ends if MASKED else None, None if begin is None else visible_begins,
    )  # fmt: skip


@jit()
def load_tile(
    cache: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    begin: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
    MASKED: tl.constexpr,
    pages: tl.tensor = None,
) -> tl.tensor:
    keys, values, page_row, kv_head = cache
    positions = start + tl.arange(0, TILE_KEYS)
    dims = tl.arange(0, TILE_DIMS)[None, :]
    readable = dims < HEAD_SIZE
    if MASKED:
        readable = readable & (positions < end)[:, None]
    if begin is not None:
        readable = readable & (positions >= begin)[:, None]
    if PAGE_SIZE % TILE_KEYS == 0:  # one wide address, where RDNA has no registers for one a key
        page = tl.load(page_row + start // PAGE_SIZE).to(tl.int64)
        first = ((page * KV_HEADS + kv_head) * PAGE_SIZE + start % PAGE_SIZE) * HEAD_SIZE
        keys, values, cells = keys + first, values + first, tl.arange(0, TILE_KEYS)
    else:
        if pages is None and MASKED and PAGE_SIZE == 1 and begin is None:
            # Spare rows repeat the last, as masking them would spill registers on RDNA.
            pages, readable = tl.load(page_row + tl.minimum(positions, end - 1)), dims < HEAD_SIZE
        elif pages is None and MASKED:
            pages = tl.load(page_row + positions // PAGE_SIZE, positions < end, other=0)
        elif pages is None:
            pages = tl.load(page_row + positions // PAGE_SIZE)
        cells = (pages.to(tl.int64) * KV_HEADS + kv_head) * PAGE_SIZE + positions % PAGE_SIZE
    offsets = cells[:, None] * HEAD_SIZE + dims
    key = tl.load(keys + offsets, readable, other=0.0)
    return key, tl.load(values + offsets, readable, other=0.0)


@jit()
def fold_tile(
    query: tl.tensor,
    state: tl.tensor,
    tile: tl.tensor,
    start: tl.tensor,
    scale: tl.tensor,
    CAP: tl.constexpr,
    SLICES: tl.constexpr,
    visible_ends: tl.tensor,
    visible_begins: tl.tensor,
) -> tl.tensor:
    weighted, top, total = state
    key, value = tile
    positions = start + tl.arange(0, key.shape[0])
    if key.dtype.primitive_bitwidth == 8:
        key, value = widen(key).to(query.dtype), widen(value).to(query.dtype)
    if SLICES == 1:
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
    else:
        WIDTH: tl.constexpr = query.shape[1] // SLICES
        lefts = tl.permute(tl.reshape(query, (query.shape[0], SLICES, WIDTH)), 1, 0, 2)
        rights = tl.permute(tl.reshape(key, (key.shape[0], SLICES, WIDTH)), 1, 2, 0)
        scores = tl.sum(tl.dot(lefts, rights, input_precision="ieee"), 0)
    if CAP != 0.0:
        tanh = 1 - 2 / (tl.exp2(scores * (scale * (2 / CAP))) + 1)
        scores = tanh * (CAP * 1.4426950408889634)  # in base two
    factor = 1.0 if CAP != 0.0 else scale
    if visible_ends is not None:
        scores = tl.where(positions[None, :] < visible_ends[:, None], scores, float("-inf"))
    if visible_begins is not None:
        scores = tl.where(positions[None, :] >= visible_begins[:, None], scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * factor)
    if visible_begins is not None:
        new_top = tl.maximum(new_top, -1e30)  # a query may have seen no key yet
    weights = tl.exp2(scores * factor - new_top[:, None])
    fade = tl.exp2(top - new_top)
    weighted = tl.dot(
        weights.to(value.dtype), value, weighted * fade[:, None], input_precision="ieee"
    )
    return weighted, new_top, total * fade + tl.sum(weights, 1)


@jit()
def sink_scores(sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return tl.load(sinks + heads) * 1.4426950408889634  # in base two


@jit()
def scaled_and_gated(
    result: tl.tensor,
    value_scale: tl.tensor,
    gates: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    if value_scale is not None:
        result *= value_scale
    if gates is not None:
        result *= tl.sigmoid(tl.load(gates + offsets, inside, other=0.0).to(tl.float32))
    return result


@jit()
def empty_state(query: tl.tensor) -> tl.tensor:
    return (
        tl.zeros(query.shape, tl.float32),
        tl.full((query.shape[0],), float("-inf"), tl.float32),
        tl.zeros((query.shape[0],), tl.float32),
    )
