"""Attention for the tokens of decoding rows. The reference is in paged.py."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels.attention.online_softmax import (
    attend_to_tile,
    cache_arguments,
    empty_state,
    fold_tile,
    head_slices,
    load_tile,
    product_dtype,
    scaled_and_gated,
    score_scale,
    sink_scores,
)
from inspan.kernels.attention.paged_cache import AttentionLayout, HeadExtras, LayerCache, WorkLists
from inspan.kernels.attention.pieces import TILE_HEADS
from inspan.kernels.attention.rope import cell_of, read_turn, turned
from inspan.kernels.tiles import tunable
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, padded, target, tl

_MERGED_DIMS = 32  # by one warp, which then needs no shared memory


class Tile(NamedTuple):
    keys: int
    threads: int
    stages: int


def _candidates(head_bytes: int, from_fp8: bool) -> list[Tile]:
    shapes = (16, 64), (32, 64), (32, 128), (64, 128), (64, 256)
    return [Tile(keys, threads, stages) for keys, threads in shapes for stages in (1, 2, 3, 5)]


@tunable("decode_attention", _candidates)
def tile_for(head_bytes: int, from_fp8: bool) -> Tile:
    if target().rdna:  # the keys of one page, which need one address between them
        return Tile(16, 256 if head_bytes > 512 else 128, 1)
    if head_bytes > 1024 or (head_bytes > 512 and from_fp8):
        return Tile(16, 256, 1)
    if from_fp8 and target().hopper:
        return Tile(64 if head_bytes <= 256 else 32, 128, 3)
    if head_bytes > 256:
        return Tile(32 if head_bytes <= 512 else 16, 128, 2)
    return Tile(64, 128, 3) if target().hopper else Tile(32, 128, 2)


def takes_wide_programs(tokens: int, cache: LayerCache) -> bool:
    """A lone token waits for each program, so half as many with twice the threads end sooner."""
    is_measured = target().hopper and cache.keys.shape[3] == 128 and cache.keys.itemsize == 2
    return tokens == 1 and is_measured


def decode_attention(
    queries: Tensor,
    cache: LayerCache,
    layout: AttentionLayout,
    work: WorkLists,
    extras: HeadExtras,
    out: Tensor,
    rope: tuple[object, object] = (None, None),
) -> None:
    """Given `rope_operands`, a lone token's queries are yet to be turned, and its key cached."""
    _, heads, head_size = queries.shape
    _, kv_heads, page_size, _ = cache.keys.shape
    pieces, bundle = len(work.pieces), work.bundle
    assert bundle == 1 or bundle * heads <= TILE_HEADS * kv_heads
    partials = out.new_empty(pieces * bundle, heads, head_size, dtype=torch.float32)
    log_totals = out.new_empty(pieces * bundle, heads, dtype=torch.float32)
    tile_dims = max(padded(head_size), 16)
    from_fp8 = cache.is_fp8 and queries.dtype is not torch.float32
    tile = tile_for(tile_dims * queries.element_size(), from_fp8)
    if takes_wide_programs(len(queries), cache):  # a second stage pays only in a larger model
        tile = Tile(64, 256, 1 if heads <= 16 else 2)
    # Left alone, widening and bundles take so many registers that a processor holds fewer programs.
    is_greedy = from_fp8 or (bundle > 1 and queries.dtype is not torch.float32)
    limits = {"maxnreg": 128} if is_greedy and target().hopper else {}
    shape = {"HEADS": heads, "HEAD_SIZE": head_size, "BUNDLE": bundle}
    launch(
        _attend_to_piece,
        (kv_heads * ceil_div(heads // kv_heads, TILE_HEADS), pieces),
        *(queries, extras.gates, extras.sinks, *cache_arguments(cache)),
        *(layout.page_table, work.pieces, out, partials, log_totals),
        *(queries.stride(0), layout.page_table.stride(0), *rope),
        HEAD_STRIDE=queries.stride(1),
        SCALE=score_scale(head_size),
        CAP=extras.cap,
        SLICES=head_slices(TILE_HEADS, head_size, tile.threads),
        KV_HEADS=kv_heads,
        PAGE_SIZE=page_size,
        TILE_HEADS=TILE_HEADS,
        TILE_KEYS=tile.keys,
        TILE_DIMS=tile_dims,
        WINDOW=layout.window,
        COLUMNS=work.pieces.shape[1],
        TO_FLOAT16=product_dtype(queries, cache) is not queries.dtype,
        **shape,
        **limits,
        num_warps=target().warps(tile.threads),
        num_stages=tile.stages,
    )
    launch(
        merge_pieces,
        (heads, len(work.merges) // bundle, ceil_div(head_size, _MERGED_DIMS)),
        *(partials, log_totals, extras.sinks, work.merges, out),
        TILE_PIECES=64,
        TILE_DIMS=_MERGED_DIMS,
        **shape,
        num_warps=1,
    )


@jit("table_stride")
def _attend_to_piece(
    queries: tl.tensor,
    gates: tl.tensor,
    sinks: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    page_table: tl.tensor,
    pieces: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    rope: tl.tensor,
    FORM: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    SLICES: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
    WINDOW: tl.constexpr,
    BUNDLE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TO_FLOAT16: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    piece = tl.program_id(1)
    token = tl.load(pieces + piece * COLUMNS) if FORM is None else 0
    slot = tl.load(pieces + piece * COLUMNS + 1)
    begin = tl.load(pieces + piece * COLUMNS + 2)
    start = tl.multiple_of(begin // TILE_KEYS * TILE_KEYS if WINDOW else begin, TILE_KEYS)
    end = tl.load(pieces + piece * COLUMNS + 3)
    was_cut = tl.load(pieces + piece * COLUMNS + 4)
    if BUNDLE > 1:
        size = tl.load(pieces + piece * COLUMNS + 5)
        first_position = tl.load(pieces + piece * COLUMNS + 6)
    kv_head, dims = tl.program_id(0) % KV_HEADS, tl.arange(0, TILE_DIMS)[None, :]
    cache = (keys, values, page_table + slot.to(tl.int64) * table_stride, kv_head)
    if end == 0:
        await_inputs(OVERLAP)
        return
    if FORM is not None:  # earlier steps wrote all keys but its own, so those need not wait
        turn, place = read_turn(rope, 0, dims, HEAD_SIZE, FORM), tl.load(rope[0])
        last_page = tl.load(cache[2] + (end - 1) // PAGE_SIZE)
        is_last = last_page * PAGE_SIZE + (end - 1) % PAGE_SIZE == place
        end -= is_last.to(tl.int32)
        if OVERLAP:
            first_tile = load_tile(
                cache, start, end, begin, KV_HEADS, HEAD_SIZE, PAGE_SIZE, TILE_KEYS, TILE_DIMS, True
            )
    await_inputs(OVERLAP)

    members = tl.program_id(0) // KV_HEADS * TILE_HEADS + tl.arange(0, TILE_HEADS)
    real, partial = members < GROUP, piece
    begins, ends = tl.zeros_like(members) + begin, tl.zeros_like(members) + end
    if BUNDLE > 1:
        later = members // GROUP
        members, real = members % GROUP, later < size
        token, partial = token + later[:, None], piece * BUNDLE + later
        ends = tl.minimum(ends, first_position + later + 1)
        if WINDOW:
            begins = tl.maximum(begins, first_position + later + 1 - WINDOW)
    heads = kv_head * GROUP + members
    inside = real[:, None] & (dims < HEAD_SIZE)
    offsets = heads[:, None] * HEAD_SIZE + dims
    sources = token * query_stride + (heads[:, None] * HEAD_STRIDE + dims)
    if FORM is None:
        query = tl.load(queries + sources, inside, other=0.0)
    else:
        NORMS: tl.constexpr = rope[5] is not None
        own = queries + heads[:, None] * HEAD_STRIDE
        query = turned(own, real[:, None], True, False, turn, NORMS, HEAD_SIZE, FORM)
        query = query.to(queries.dtype.element_ty)
        rows = tl.arange(0, TILE_HEADS)[:, None]  # each has the key, as each query will meet it
        own = queries + HEADS * HEAD_STRIDE + kv_head * HEAD_SIZE + rows * 0
        key = turned(own, is_last, False, False, turn, NORMS, HEAD_SIZE, FORM).to(query.dtype)
        own += KV_HEADS * HEAD_SIZE
        value = turned(own, is_last, False, True, turn, NORMS, HEAD_SIZE, FORM).to(query.dtype)
        cell = cell_of(place, kv_head, KV_HEADS, PAGE_SIZE) * HEAD_SIZE + rows * 0 + dims
        writes = is_last & (rows == 0) & (dims < HEAD_SIZE)
        tl.store(keys + cell, key, writes)
        tl.store(values + cell, value, writes)
    if TO_FLOAT16:
        query = query.to(tl.float32).to(tl.float16)
    scale = SCALE if key_scale is None else SCALE * key_scale

    state = empty_state(query)
    if BUNDLE > 1:  # a token may see none of this piece
        state = (state[0], tl.full((TILE_HEADS,), -1e30, tl.float32), state[2])
    if FORM is not None:
        score = tl.sum(query.to(tl.float32) * key.to(tl.float32), 1) * scale
        state = value.to(tl.float32), tl.where(is_last, score, state[1]), state[2] + is_last
        if OVERLAP:
            state = fold_tile(query, state, first_tile, start, scale, CAP, SLICES, ends, begins)
            start += TILE_KEYS
    for position in range(start, end, TILE_KEYS):
        state = attend_to_tile(
            query, state, cache, position, end, ends,
            scale, KV_HEADS, HEAD_SIZE, PAGE_SIZE, TILE_KEYS, CAP, MASKED=True, SLICES=SLICES,
            begin=begin if WINDOW else None, visible_begins=begins,
        )  # fmt: skip
    weighted, top, total = state
    if BUNDLE > 1:
        total = tl.where(total == 0, 1.0, total)  # and then its top leaves it out of the merge

    if sinks is not None:  # a row that was cut gets its sink in the merge
        sink = sink_scores(sinks, tl.minimum(heads, HEADS - 1))
        total += tl.where(was_cut != 0, 0.0, tl.exp2(sink - top))
    result = scaled_and_gated(weighted / total[:, None], value_scale, gates, sources, inside)
    if was_cut:
        cells = partial * HEADS + heads
        tl.store(partials + (cells[:, None] * HEAD_SIZE + dims), result, inside)
        tl.store(log_totals + cells, top + tl.log2(total), real)
    else:
        tl.store(out + token * HEADS * HEAD_SIZE + offsets, result, inside)


@jit()
def _read_merge(merges: tl.tensor, index: tl.tensor, BUNDLE: tl.constexpr) -> tl.tensor:
    merge, real = merges + index * 3, index < tl.num_programs(1) * BUNDLE
    return tl.load(merge, real), tl.load(merge + 1, real), tl.load(merge + 2, real, other=0)


@jit()
def merge_pieces(
    partials: tl.tensor,
    log_totals: tl.tensor,
    sinks: tl.tensor,
    merges: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE_PIECES: tl.constexpr,
    TILE_DIMS: tl.constexpr,
    BUNDLE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """There are programs for as many merges as a step without drafts has. More take turns."""
    head, index = tl.program_id(0), tl.program_id(1)
    token, first, count = _read_merge(merges, index, BUNDLE)
    await_inputs(OVERLAP)
    dims = tl.program_id(2) * TILE_DIMS + tl.arange(0, TILE_DIMS)
    while count > 0:
        index += tl.num_programs(1)
        following = _read_merge(merges, index, BUNDLE)
        sources = (partials, log_totals, first, count)
        merged = _merged(sources, sinks, head, HEADS, HEAD_SIZE, TILE_PIECES, TILE_DIMS, BUNDLE)
        tl.store(out + (token * HEADS + head) * HEAD_SIZE + dims, merged, dims < HEAD_SIZE)
        token, first, count = following


@jit()
def _merged(
    sources: tl.tensor,
    sinks: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE_PIECES: tl.constexpr,
    TILE_DIMS: tl.constexpr,
    BUNDLE: tl.constexpr,
) -> tl.tensor:
    partials, log_totals, first, count = sources
    dims = tl.program_id(2) * TILE_DIMS + tl.arange(0, TILE_DIMS)
    weighted = tl.zeros((TILE_DIMS,), tl.float32)
    top = float("-inf")
    total = 0.0
    if sinks is not None:
        top, total = sink_scores(sinks, head), 1.0
    for start in range(0, count, TILE_PIECES):
        index = start + tl.arange(0, TILE_PIECES)
        cells = (first + index * BUNDLE) * HEADS + head
        logs = tl.load(log_totals + cells, index < count, other=float("-inf"))
        inside = (index < count)[:, None] & (dims < HEAD_SIZE)[None, :]
        parts = tl.load(partials + cells[:, None] * HEAD_SIZE + dims[None, :], inside, other=0.0)
        new_top = tl.maximum(top, tl.max(logs))
        weights = tl.exp2(logs - new_top)
        fade = tl.exp2(top - new_top)
        weighted = weighted * fade + tl.sum(parts * weights[:, None], 0)
        total = total * fade + tl.sum(weights)
        top = new_top
    return weighted / total
