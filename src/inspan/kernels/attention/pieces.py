"""The work lists of decode attention.

The contexts are cut into pieces of about equal length, so that one long context or many short ones
fill the card alike. A second kernel merges the pieces of those that were cut.

The heads that share a KV head seldom fill a tile, so a row's tokens are bundled: a few that follow
each other share their pieces, and the cache is read once for them all.
"""

from __future__ import annotations

import torch
from torch import Tensor

from inspan.kernels.step import Step, read_row
from inspan.kernels.toolchain import jit, launch, tl

TILE_HEADS = 16  # the fewest rows that a matrix unit takes
_PIECE_UNIT = 64  # a multiple of every tile's keys
_PROGRAMS_PER_PROCESSOR = 4


def cut_budget(processors: int, kv_heads: int) -> int:
    """How many pieces it takes to fill the card."""
    return max(2, processors * _PROGRAMS_PER_PROCESSOR // kv_heads)


def bundle_for(group: int, drafts: int) -> int:
    """The most tokens in a bundle, where `group` heads share a KV head."""
    return max(1, min(TILE_HEADS // group, 1 + drafts))


def plan_bundles(step: Step, bundle: int) -> Tensor | None:
    """For each decoding token, the size of the bundle that it leads. Padding's is unwritten."""
    if bundle == 1 or not step.decoding_rows:
        return None
    sizes = torch.empty_like(step.decoding_slots)
    launch(_plan_bundles, (step.decoding_rows,), step.rows, sizes, bundle, 32, num_warps=1)
    return sizes


def plan_pieces(
    slots: Tensor,
    positions: Tensor,
    budget: int,
    window: int = 0,
    sizes: Tensor | None = None,
    bundle: int = 1,
) -> tuple[Tensor, Tensor]:
    """Work lists for the leading tokens, of sizes that depend on how many `slots` there are alone.

    A piece is (token, slot, start, end, whether the context was cut), longest first, and a merge
    is (token, first partial, pieces). Those that are left over have an end or a count of zero.
    With the `sizes` of bundles only their first tokens have pieces, which also hold the size and
    that token's position. Each piece has room for `bundle` partials.
    """
    tokens = len(slots)
    pieces = slots.new_empty(tokens + budget - 1 if tokens else 0, 5 if bundle == 1 else 7)
    merges = slots.new_empty(min(tokens, budget // 2) * bundle, 3)
    if tokens:
        launch(
            _plan_pieces,
            (tokens,),
            *(slots, positions, sizes, pieces, merges, tokens, len(pieces), len(merges), budget),
            *(window, bundle, pieces.shape[1], _PIECE_UNIT, 256),
        )
    return pieces, merges


@jit()
def _plan_bundles(
    rows: tl.tensor, sizes: tl.tensor, BUNDLE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    first, count, _, _ = read_row(rows, tl.program_id(0))
    for done in range(0, count, BLOCK):
        index = done + tl.arange(0, BLOCK)
        size = tl.where(index % BUNDLE == 0, tl.minimum(count - index, BUNDLE), 0)
        tl.store(sizes + first + index, size, index < count)


@jit()
def _context(
    inputs: tl.tensor, sizes: tl.tensor, tokens: tl.tensor, WINDOW: tl.constexpr, UNIT: tl.constexpr
) -> tl.tensor:
    """Its first key and end, its length from the whole unit in which it begins, and its tokens."""
    slots, positions, count = inputs
    real = tl.load(slots + tokens, tokens < count, other=-1) >= 0
    size = real.to(tl.int32) if sizes is None else tl.load(sizes + tokens, real, other=0)
    position = tl.load(positions + tokens, size > 0, other=0)
    begin = tl.maximum(position + 1 - WINDOW, 0) if WINDOW else position * 0
    return begin, position + size, position + size - begin // UNIT * UNIT, size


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
    sizes: tl.tensor,
    pieces: tl.tensor,
    merges: tl.tensor,
    count: tl.tensor,
    piece_room: tl.tensor,
    merge_room: tl.tensor,
    budget: tl.tensor,
    WINDOW: tl.constexpr,
    BUNDLE: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each token's program works out every token's cut, and from them where its own entries go."""
    token, index, inputs = tl.program_id(0), tl.arange(0, BLOCK), (slots, positions, count)
    total = tl.zeros((), tl.int64)
    for done in range(0, count, BLOCK):
        total += tl.sum(_context(inputs, sizes, done + index, WINDOW, UNIT)[2].to(tl.int64))
    begin, end, length, size = _context(inputs, sizes, token, WINDOW, UNIT)
    span, own = _cut(length, total, budget, UNIT)
    first, merge, all_pieces, all_merges = 0, 0, 0, 0
    for done in range(0, count, BLOCK):
        _, _, lengths, tokens = _context(inputs, sizes, done + index, WINDOW, UNIT)
        spans, counts = _cut(lengths, total, budget, UNIT)
        ahead = (spans > span) | ((spans == span) & (done + index < token))
        first += tl.sum(tl.where(ahead, counts, 0))
        merge += tl.sum(tl.where(ahead & (counts > 1), tokens, 0))
        all_pieces += tl.sum(counts)
        all_merges += tl.sum(tl.where(counts > 1, tokens, 0))

    for done in range(0, own, BLOCK):
        piece, real = pieces + (first + done + index) * COLUMNS, done + index < own
        start = end - length + (done + index) * span
        tl.store(piece, token, real)
        tl.store(piece + 1, tl.load(slots + token), real)
        tl.store(piece + 2, tl.maximum(start, begin), real)
        tl.store(piece + 3, tl.minimum(start + span, end), real)
        tl.store(piece + 4, (own > 1).to(tl.int32), real)
        if BUNDLE > 1:
            tl.store(piece + 5, size, real)
            tl.store(piece + 6, end - size, real)
    if own > 1:
        tl.store(merges + (merge + index) * 3, token + index, index < size)
        tl.store(merges + (merge + index) * 3 + 1, first * BUNDLE + index, index < size)
        tl.store(merges + (merge + index) * 3 + 2, own, index < size)
    if token == 0:
        for done in range(all_pieces, piece_room, BLOCK):
            tl.store(pieces + (done + index) * COLUMNS + 3, 0, done + index < piece_room)
        for done in range(all_merges, merge_room, BLOCK):
            tl.store(merges + (done + index) * 3 + 2, 0, done + index < merge_room)
