"""Attention for the tokens of decoding rows, each by itself. The reference is in attention.py.

The contexts are cut into pieces of about equal length, so that one long context or many short ones
fill the card alike. A second kernel merges the pieces of those that were cut.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels.online_softmax import (
    attend_to_tile,
    cache_arguments,
    empty_state,
    product_dtype,
    scaled_and_gated,
    score_scale,
    sink_scores,
)
from inspan.kernels.paged_cache import AttentionLayout, HeadExtras, LayerCache, WorkLists
from inspan.kernels.tiles import tunable
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, padded, target, tl

_PIECE_UNIT = 64  # a multiple of every tile's keys
_TILE_HEADS = 16  # the fewest rows that a matrix unit takes
_PROGRAMS_PER_PROCESSOR = 4


class Tile(NamedTuple):
    keys: int
    threads: int
    stages: int


def _candidates(head_bytes: int, from_fp8: bool) -> list[Tile]:
    shapes = (16, 64), (32, 64), (32, 128), (64, 128), (64, 256)
    return [Tile(keys, threads, stages) for keys, threads in shapes for stages in (1, 2, 3, 5)]


@tunable("decode_attention", _candidates)
def tile_for(head_bytes: int, from_fp8: bool) -> Tile:
    if target().rdna:
        return Tile(16, 128, 1)  # the keys of one page, which need one address between them
    if from_fp8 and target().hopper:
        return Tile(64 if head_bytes <= 256 else 32, 128, 3)
    if head_bytes > 256:
        return Tile(32 if head_bytes <= 512 else 16, 128, 2)
    return Tile(64, 128, 3) if target().hopper else Tile(32, 128, 2)


def cut_budget(processors: int, kv_heads: int) -> int:
    """How many pieces it takes to fill the card."""
    return max(2, processors * _PROGRAMS_PER_PROCESSOR // kv_heads)


def plan_pieces(
    slots: Tensor, positions: Tensor, budget: int, window: int = 0
) -> tuple[Tensor, Tensor]:
    """Work lists for the leading tokens, of sizes that depend on how many `slots` there are alone.

    A piece is (token, slot, start, end, whether the context was cut), longest first, and a merge
    is (token, first piece, pieces). Those that are left over have an end or a count of zero.
    """
    tokens = len(slots)
    pieces = slots.new_empty(tokens + budget - 1 if tokens else 0, 5)
    merges = slots.new_empty(min(tokens, budget // 2), 3)
    if tokens:
        sizes = tokens, len(pieces), len(merges), budget
        launch(
            _plan_pieces,
            (tokens,),
            slots,
            positions,
            pieces,
            merges,
            *sizes,
            window,
            _PIECE_UNIT,
            256,
        )
    return pieces, merges


def decode_attention(
    queries: Tensor,
    cache: LayerCache,
    layout: AttentionLayout,
    work: WorkLists,
    extras: HeadExtras,
    out: Tensor,
) -> None:
    _, heads, head_size = queries.shape
    _, kv_heads, page_size, _ = cache.keys.shape
    pieces = len(work.pieces)
    partials = torch.empty(pieces, heads, head_size, dtype=torch.float32, device=out.device)
    log_totals = torch.empty(pieces, heads, dtype=torch.float32, device=out.device)
    tile_dims = max(padded(head_size), 16)
    from_fp8 = cache.is_fp8 and queries.dtype is not torch.float32
    tile = tile_for(tile_dims * queries.element_size(), from_fp8)
    # Left alone, widening takes so many registers that a processor holds only half its programs.
    limits = {"maxnreg": 128} if from_fp8 and target().hopper else {}
    shape = {"HEADS": heads, "HEAD_SIZE": head_size, "TILE_DIMS": tile_dims}
    launch(
        _attend_to_piece,
        (kv_heads * ceil_div(heads // kv_heads, _TILE_HEADS), pieces),
        *(queries, extras.gates, extras.sinks, *cache_arguments(cache)),
        *(layout.page_table, work.pieces, out, partials, log_totals),
        *(queries.stride(0), layout.page_table.stride(0)),
        HEAD_STRIDE=queries.stride(1),
        SCALE=score_scale(head_size),
        CAP=extras.cap,
        KV_HEADS=kv_heads,
        PAGE_SIZE=page_size,
        TILE_HEADS=_TILE_HEADS,
        TILE_KEYS=tile.keys,
        WINDOWED=layout.window > 0,
        TO_FLOAT16=product_dtype(queries, cache) is not queries.dtype,
        **shape,
        **limits,
        num_warps=target().warps(tile.threads),
        num_stages=tile.stages,
    )
    launch(
        _merge_pieces,
        (heads, len(work.merges)),
        *(partials, log_totals, extras.sinks, work.merges, out),
        TILE_PIECES=32,
        **shape,
    )


@jit()
def _context(
    inputs: tl.tensor, tokens: tl.tensor, WINDOW: tl.constexpr, UNIT: tl.constexpr
) -> tl.tensor:
    """Its first key and its end, and its length from the whole unit in which it begins."""
    slots, positions, count = inputs
    real = tl.load(slots + tokens, tokens < count, other=-1) >= 0
    end = tl.load(positions + tokens, real, other=-1) + 1
    begin = tl.maximum(end - WINDOW, 0) if WINDOW else end * 0
    return begin, end, end - begin // UNIT * UNIT


@jit()
def _cut(length: tl.tensor, total: tl.tensor, budget: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """How long its pieces are, and how many it has."""
    shares = tl.maximum(length.to(tl.int64) * budget // tl.maximum(total, 1), 1).to(tl.int32)
    span = tl.maximum(tl.cdiv(length, shares * UNIT), 1) * UNIT
    return span, tl.cdiv(length, span)


@jit("count", "piece_room", "merge_room", "budget")
def _plan_pieces(
    slots: tl.tensor,
    positions: tl.tensor,
    pieces: tl.tensor,
    merges: tl.tensor,
    count: tl.tensor,
    piece_room: tl.tensor,
    merge_room: tl.tensor,
    budget: tl.tensor,
    WINDOW: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each token's program works out every token's cut, and from them where its own entries go."""
    token, index, inputs = tl.program_id(0), tl.arange(0, BLOCK), (slots, positions, count)
    total = tl.zeros((), tl.int64)
    for done in range(0, count, BLOCK):
        total += tl.sum(_context(inputs, done + index, WINDOW, UNIT)[2].to(tl.int64))
    begin, end, length = _context(inputs, token, WINDOW, UNIT)
    span, own = _cut(length, total, budget, UNIT)
    first, merge, all_pieces, all_merges = 0, 0, 0, 0
    for done in range(0, count, BLOCK):
        spans, counts = _cut(_context(inputs, done + index, WINDOW, UNIT)[2], total, budget, UNIT)
        ahead = (spans > span) | ((spans == span) & (done + index < token))
        first += tl.sum(tl.where(ahead, counts, 0))
        merge += tl.sum((ahead & (counts > 1)).to(tl.int32))
        all_pieces += tl.sum(counts)
        all_merges += tl.sum((counts > 1).to(tl.int32))

    for done in range(0, own, BLOCK):
        piece, real = pieces + (first + done + index) * 5, done + index < own
        start = end - length + (done + index) * span
        tl.store(piece, token, real)
        tl.store(piece + 1, tl.load(slots + token), real)
        tl.store(piece + 2, tl.maximum(start, begin), real)
        tl.store(piece + 3, tl.minimum(start + span, end), real)
        tl.store(piece + 4, (own > 1).to(tl.int32), real)
    if own > 1:
        tl.store(merges + merge * 3, token)
        tl.store(merges + merge * 3 + 1, first)
        tl.store(merges + merge * 3 + 2, own)
    if token == 0:
        for done in range(all_pieces, piece_room, BLOCK):
            tl.store(pieces + (done + index) * 5 + 3, 0, done + index < piece_room)
        for done in range(all_merges, merge_room, BLOCK):
            tl.store(merges + (done + index) * 3 + 2, 0, done + index < merge_room)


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
    HEAD_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
    WINDOWED: tl.constexpr,
    TO_FLOAT16: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    piece = tl.program_id(1)
    token = tl.load(pieces + piece * 5)
    slot = tl.load(pieces + piece * 5 + 1)
    begin = tl.load(pieces + piece * 5 + 2)
    start = tl.multiple_of(begin // TILE_KEYS * TILE_KEYS if WINDOWED else begin, TILE_KEYS)
    end = tl.load(pieces + piece * 5 + 3)
    was_cut = tl.load(pieces + piece * 5 + 4)
    await_inputs(OVERLAP)
    if end == 0:
        return

    kv_head = tl.program_id(0) % KV_HEADS
    members = tl.program_id(0) // KV_HEADS * TILE_HEADS + tl.arange(0, TILE_HEADS)
    heads = kv_head * GROUP + members
    dims = tl.arange(0, TILE_DIMS)[None, :]
    inside = (members < GROUP)[:, None] & (dims < HEAD_SIZE)
    offsets = heads[:, None] * HEAD_SIZE + dims
    sources = token * query_stride + (heads[:, None] * HEAD_STRIDE + dims)
    query = tl.load(queries + sources, inside, other=0.0)
    if TO_FLOAT16:
        query = query.to(tl.float32).to(tl.float16)
    scale = SCALE if key_scale is None else SCALE * key_scale

    cache = (keys, values, page_table + slot.to(tl.int64) * table_stride, kv_head)
    ends = tl.zeros((TILE_HEADS,), tl.int32) + end
    state = empty_state(query)
    for position in range(start, end, TILE_KEYS):
        state = attend_to_tile(
            query, state, cache, position, end, ends,
            scale, KV_HEADS, HEAD_SIZE, PAGE_SIZE, TILE_KEYS, CAP, MASKED=True,
            begin=begin if WINDOWED else None, visible_begins=tl.zeros_like(ends) + begin,
        )  # fmt: skip
    weighted, top, total = state

    if sinks is not None:  # a row that was cut gets its sink in the merge
        sink = sink_scores(sinks, tl.minimum(heads, HEADS - 1))
        total += tl.where(was_cut != 0, 0.0, tl.exp2(sink - top))
    result = scaled_and_gated(weighted / total[:, None], value_scale, gates, sources, inside)
    if was_cut:
        tl.store(partials + piece * HEADS * HEAD_SIZE + offsets, result, inside)
        tl.store(log_totals + piece * HEADS + heads, top + tl.log2(total), members < GROUP)
    else:
        tl.store(out + token * HEADS * HEAD_SIZE + offsets, result, inside)


@jit()
def _merge_pieces(
    partials: tl.tensor,
    log_totals: tl.tensor,
    sinks: tl.tensor,
    merges: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE_PIECES: tl.constexpr,
    TILE_DIMS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    token = tl.load(merges + tl.program_id(1) * 3)
    first = tl.load(merges + tl.program_id(1) * 3 + 1)
    count = tl.load(merges + tl.program_id(1) * 3 + 2)
    await_inputs(OVERLAP)
    if count == 0:
        return

    dims = tl.arange(0, TILE_DIMS)
    weighted = tl.zeros((TILE_DIMS,), tl.float32)
    top = float("-inf")
    total = 0.0
    if sinks is not None:
        top, total = sink_scores(sinks, head), 1.0
    for start in range(0, count, TILE_PIECES):
        index = start + tl.arange(0, TILE_PIECES)
        cells = (first + index) * HEADS + head
        logs = tl.load(log_totals + cells, index < count, other=float("-inf"))
        inside = (index < count)[:, None] & (dims < HEAD_SIZE)[None, :]
        parts = tl.load(partials + cells[:, None] * HEAD_SIZE + dims[None, :], inside, other=0.0)
        new_top = tl.maximum(top, tl.max(logs))
        weights = tl.exp2(logs - new_top)
        fade = tl.exp2(top - new_top)
        weighted = weighted * fade + tl.sum(parts * weights[:, None], 0)
        total = total * fade + tl.sum(weights)
        top = new_top
    tl.store(out + (token * HEADS + head) * HEAD_SIZE + dims, weighted / total, dims < HEAD_SIZE)
