"""Attention for rows of many tokens, a tile of queries a program. See paged.reference."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels.attention.online_softmax import (
    attend_to_tile,
    cache_arguments,
    empty_state,
    head_slices,
    product_dtype,
    scaled_and_gated,
    score_scale,
    sink_scores,
)
from inspan.kernels.attention.paged_cache import AttentionLayout, HeadExtras, LayerCache
from inspan.kernels.step import read_row
from inspan.kernels.tiles import tunable
from inspan.kernels.toolchain import await_inputs, jit, launch, padded, target, tl, triton

GLUON_RELEASES = ("3.6.", "3.8.", "3.9.")  # Gluon is experimental, so only those that were tried


class Tile(NamedTuple):
    queries: int
    keys: int
    threads: int
    stages: int


def _candidates(head_size: int, value_bytes: int) -> list[Tile]:
    shapes = (32, 16), (64, 16), (64, 32), (64, 64), (128, 16), (128, 32), (128, 64)
    return [
        Tile(queries, keys, threads, stages)
        for queries, keys in shapes
        for threads in (128, 256)
        for stages in (1, 3)
    ]


@tunable("prefill_attention", _candidates)
def tile_for(head_size: int, value_bytes: int) -> Tile:
    """docs/amd.md says where AMD's come from."""
    if value_bytes == 4:
        return Tile(32 if head_size <= 128 else 16, 16, 256, 1)
    card = target()
    if card.hopper:
        if head_size > 256:
            return Tile(32, 32, 256, 2)
        if head_size > 128:
            return Tile(128, 64, 256, 3 if value_bytes == 1 else 2)
        if value_bytes == 1:
            return Tile(128, 64, 128, 3)
        return Tile(128, 128, 256, 3) if head_size > 64 else Tile(128, 64, 256, 5)
    if head_size > 128 and card.lanes == 64:
        return Tile(64, 16, 256, 2 if value_bytes == 2 and head_size <= 256 else 1)
    if head_size > 128:
        return Tile(32 if head_size <= 256 else 16, 16, 256, 1)
    if not card.rdna:
        return Tile(64, 32, 256, 1)
    if value_bytes == 1:
        return Tile(64, 16, 256, 1)
    has_gfx12_units = card.fp8 is not None  # whose operands take half the registers of gfx11's
    return Tile(64, 32, 128, 1) if has_gfx12_units or head_size <= 64 else Tile(128, 16, 256, 1)


def _tile(head_size: int, dtype: torch.dtype, cache_dtype: torch.dtype) -> Tile:
    """An fp8 cache has tiles of its own, unless it is widened to float32."""
    return tile_for(head_size, (dtype if dtype is torch.float32 else cache_dtype).itemsize)


def tile_queries(head_size: int, dtype: torch.dtype, cache_dtype: torch.dtype) -> int:
    return _tile(head_size, dtype, cache_dtype).queries


def _suits_gluon(cache: LayerCache) -> bool:
    *_, page_size, head_size = cache.keys.shape
    fits = cache.keys.itemsize == 2 and head_size in (128, 256) and page_size % 16 == 0
    return fits and target().hopper and triton.__version__.startswith(GLUON_RELEASES)


def prefill_attention(
    queries: Tensor,
    cache: LayerCache,
    layout: AttentionLayout,
    tiles: Tensor,
    extras: HeadExtras,
    out: Tensor,
) -> None:
    """`tiles` are the prompts' rows, cut by `tile_queries`."""
    _, heads, head_size = queries.shape
    _, kv_heads, page_size, _ = cache.keys.shape
    tile = _tile(head_size, queries.dtype, cache.keys.dtype)
    is_plain = not (layout.window or extras.cap) and layout.visible_ends is None
    if is_plain and tile.queries == 128 and _suits_gluon(cache):
        from inspan.kernels.attention.hopper_prefill import hopper_prefill

        hopper_prefill(queries, cache, layout, tiles, extras, out)
        return
    dtype = product_dtype(queries, cache)
    if dtype is not queries.dtype:  # converted in the kernel, they would take up its registers
        queries = queries.new_empty_strided(queries.shape, queries.stride(), dtype=dtype).copy_(
            queries
        )
    launch(
        _attend_causally,
        (heads, len(tiles)),
        *(queries, extras.gates, extras.sinks, *cache_arguments(cache)),
        *(layout.page_table, tiles, layout.visible_ends, out),
        *(queries.stride(0), layout.page_table.stride(0)),
        HEAD_STRIDE=queries.stride(1),
        SCALE=score_scale(head_size),
        CAP=extras.cap,
        SLICES=head_slices(tile.queries, head_size, tile.threads),
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        PAGE_SIZE=page_size,
        TILE_QUERIES=tile.queries,
        TILE_KEYS=tile.keys,
        TILE_DIMS=max(padded(head_size), 16),
        WINDOW=layout.window,
        ONE_LOOP=target().rdna and head_size > 128,  # which masks every tile, but does not spill
        PAGES_AHEAD=tile.keys == 128,  # so that every stage holds keys, for which these have room
        num_warps=target().warps(tile.threads),
        num_stages=tile.stages,
    )


@jit("table_stride")
def _attend_causally(
    queries: tl.tensor,
    gates: tl.tensor,
    sinks: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    page_table: tl.tensor,
    tiles: tl.tensor,
    visible_ends: tl.tensor,
    out: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    HEAD_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    SLICES: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
    WINDOW: tl.constexpr,
    ONE_LOOP: tl.constexpr,
    PAGES_AHEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    first_token, count, slot, first_position = read_row(tiles, tl.program_id(1))
    await_inputs(OVERLAP)

    index = tl.arange(0, TILE_QUERIES)
    tokens = first_token + index[:, None]
    dims = tl.arange(0, TILE_DIMS)[None, :]
    inside = (index < count)[:, None] & (dims < HEAD_SIZE)
    sources = tokens * query_stride + head * HEAD_STRIDE + dims
    query = tl.load(queries + sources, inside, other=0.0)
    scale = SCALE if key_scale is None else SCALE * key_scale

    cache = (keys, values, page_table + slot * table_stride, head // (HEADS // KV_HEADS))
    end = first_position + count
    ends = first_position + index + 1
    begins = ends - WINDOW
    last_begin = end - WINDOW
    if visible_ends is not None:
        ends = tl.load(visible_ends + first_token + index, index < count, other=end)
        end = tl.max(ends)
    seen_by_all = first_position // TILE_KEYS * TILE_KEYS
    state = empty_state(query)
    begin = tl.maximum(first_position + 1 - WINDOW, 0)
    if ONE_LOOP:
        seen_by_all = begin // TILE_KEYS * TILE_KEYS if WINDOW else 0
    elif WINDOW:
        inside_every_window = tl.cdiv(tl.maximum(last_begin, 0), TILE_KEYS) * TILE_KEYS
        inside_every_window = tl.minimum(inside_every_window, seen_by_all)
        for position in range(begin // TILE_KEYS * TILE_KEYS, inside_every_window, TILE_KEYS):
            state = attend_to_tile(
                query, state, cache, position, end, ends,
                scale, KV_HEADS, HEAD_SIZE, PAGE_SIZE, TILE_KEYS, CAP, MASKED=True, SLICES=SLICES,
                begin=begin, visible_begins=begins,
            )  # fmt: skip
    if not ONE_LOOP:
        unmasked = inside_every_window if WINDOW else 0
        ahead = unmasked + tl.arange(0, TILE_KEYS)
        following = tl.load(cache[2] + ahead // PAGE_SIZE, ahead < end, other=0)
        for position in range(unmasked, seen_by_all, TILE_KEYS):
            pages, ahead = following, position + TILE_KEYS + tl.arange(0, TILE_KEYS)
            following = tl.load(cache[2] + ahead // PAGE_SIZE, ahead < end, other=0)
            state = attend_to_tile(
                query, state, cache, position, end, ends,
                scale, KV_HEADS, HEAD_SIZE, PAGE_SIZE, TILE_KEYS, CAP, MASKED=False, SLICES=SLICES,
                pages=pages if PAGES_AHEAD else None,
            )  # fmt: skip
    for position in range(seen_by_all, end, TILE_KEYS):
        state = attend_to_tile(
            query, state, cache, position, end, ends,
            scale, KV_HEADS, HEAD_SIZE, PAGE_SIZE, TILE_KEYS, CAP, MASKED=True, SLICES=SLICES,
            begin=begin if WINDOW else None, visible_begins=begins,
        )  # fmt: skip
    weighted, top, total = state
    if sinks is not None:
        total += tl.exp2(sink_scores(sinks, head) - top)
    result = scaled_and_gated(weighted / total[:, None], value_scale, gates, sources, inside)
    tl.store(out + (tokens * HEADS + head) * HEAD_SIZE + dims, result, inside)
