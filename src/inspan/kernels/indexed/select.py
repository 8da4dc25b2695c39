"""The indexer's scores, and each token's best groups of keys.

A group scores Σ weight × ReLU(query · key) over the indexer's heads. Of equal ones the earliest
wins. A token reads the best whole groups up to its own place, and the unfinished one after them.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from inspan.core.model.spec import IndexerSpec
from inspan.kernels.indexed.layout import IndexedLayout
from inspan.kernels.indexed.store import place_of
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, padded, target, tl

_MOST_SCORES = 1 << 26  # held at once. A graph has room for the longest context
_MOST_REFERENCE_PRODUCTS = 1 << 24
_PROGRAMS_PER_PROCESSOR = 4


class Tile(NamedTuple):
    queries: int  # the heads of one token, and if those are fewer, of the next
    keys: int
    threads: int
    stages: int


def tile_for(tokens: int, size: int, value_bytes: int) -> Tile:
    if target().hopper and value_bytes == 2:
        return Tile(64 if tokens > 4 else 16, 64, 128, 3)
    return Tile(16, 16, 128, 1) if size * value_bytes > 256 else Tile(16, 32, 128, 1)


def reference(
    queries: Tensor, weights: Tensor | None, keys: Tensor, layout: IndexedLayout, spec: IndexerSpec
) -> Tensor:
    """[tokens, `spec.width`]: places in the cache, by position. What is left over means nothing.

    `queries` is [tokens, heads, size], `weights` [tokens, heads], and `keys` an IndexCache's.
    """
    out, page_size = layout.slots.new_zeros(len(queries), spec.width), keys.shape[1]
    for first, count, slot, start in layout.rows.tolist():
        if not count:
            continue
        positions = torch.arange(start + count, dtype=torch.int32, device=out.device)
        places = layout.page_table[slot, positions // page_size] * page_size + positions % page_size
        pooled = keys.flatten(0, 1)[places[spec.group - 1 :: spec.group]].float()
        most = max(1, _MOST_REFERENCE_PRODUCTS // (spec.heads * len(places)))
        for done in range(0, count, most):
            tokens = slice(first + done, first + min(done + most, count))
            scores = (queries[tokens].float() @ pooled.T).relu()
            scores = (scores if weights is None else scores * weights[tokens, :, None]).sum(1)
            own = layout.positions[tokens, None]
            groups = (own + 1) // spec.group
            scores.masked_fill_(positions[: len(pooled)] >= groups, -math.inf)
            best = scores.argsort(dim=1, descending=True, stable=True)[:, : spec.groups]
            is_best = scores.new_zeros(len(own), len(pooled) + 1, dtype=torch.bool)
            is_read = is_best.scatter_(1, best, True)[:, positions // spec.group]
            is_read = (is_read | (positions >= groups * spec.group)) & (positions <= own)
            read = is_read.byte().argsort(dim=1, descending=True, stable=True)[:, : spec.width]
            out[tokens, : read.shape[1]] = places[read]
    return out


def select_keys(
    queries: Tensor, weights: Tensor | None, keys: Tensor, layout: IndexedLayout, spec: IndexerSpec
) -> Tensor:
    tokens, heads, size = queries.shape
    table, page_size = layout.page_table, keys.shape[1]
    room = ceil_div(table.shape[1] * page_size, spec.group * 16) * 16
    most = max(_MOST_SCORES // room // 16, 1) * 16  # so that every slice is aligned alike
    ranks = table.new_empty(min(tokens, most), room)
    out = table.new_empty(tokens, spec.width)
    tile_dims, tile_heads = max(padded(size), 16), padded(heads)
    tile = tile_for(tokens, tile_dims, queries.element_size())
    tile_tokens, programs = max(tile.queries // tile_heads, 1), target().processors
    shape = {"GROUP": spec.group, "BEST": spec.groups, "PAGE_SIZE": page_size}
    for first in range(0, tokens, most):
        own, count = slice(first, first + most), min(tokens - first, most)
        step = layout.slots[own], layout.positions[own], table, ranks
        tiles = ceil_div(count, tile_tokens)
        splits = ceil_div(programs * _PROGRAMS_PER_PROCESSOR, tiles)
        launch(
            _score,
            (min(splits, ceil_div(room, tile.keys)), tiles),
            *(queries[own], None if weights is None else weights[own], keys, *step),
            *(count, 0 if weights is None else weights.stride(0), table.stride(0), room),
            **shape,
            HEADS=heads,
            SIZE=size,
            TILE_TOKENS=tile_tokens,
            TILE_HEADS=tile_heads,
            TILE_KEYS=tile.keys,
            TILE_DIMS=tile_dims,
            num_warps=target().warps(tile.threads),
            num_stages=tile.stages,
        )
        # It overlaps with no kernel, so attention may read a selection as it does a layout.
        launch(
            _select,
            (count,),
            *(*step, out[own], table.stride(0), room),
            **shape,
            TILE_GROUP=padded(spec.group),
            BLOCK=4096,
            num_warps=target().warps(512),
        )
    return out


@jit("count", "weight_stride", "table_stride")
def _score(
    queries: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    ranks: tl.tensor,
    count: tl.tensor,
    weight_stride: tl.tensor,
    table_stride: tl.tensor,
    room: tl.tensor,
    GROUP: tl.constexpr,
    BEST: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`ranks` are integers in the order of the scores. A token that reads every group gets none."""
    tokens = tl.program_id(1) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    own_slots = tl.load(slots + tokens, tokens < count, other=-1)
    groups = (tl.load(positions + tokens, tokens < count, other=0) + 1) // GROUP
    start = tl.program_id(0) * TILE_KEYS
    own_slots = tl.where(groups > tl.maximum(start, BEST), own_slots, -1)
    slot = tl.max(own_slots)
    await_inputs(OVERLAP)
    if slot < 0:
        return

    rows, dims = tl.arange(0, TILE_TOKENS * TILE_HEADS), tl.arange(0, TILE_DIMS)[None, :]
    of_rows = (tl.program_id(1) * TILE_TOKENS + rows // TILE_HEADS).to(tl.int64)
    of_rows, heads = tl.minimum(of_rows, count - 1), tl.minimum(rows % TILE_HEADS, HEADS - 1)
    vectors = queries + (of_rows * HEADS + heads)[:, None] * SIZE
    query = tl.trans(tl.load(vectors + dims, dims < SIZE, other=0.0))
    weight = (rows % TILE_HEADS < HEADS).to(tl.float32)
    if weights is not None:
        weight *= tl.load(weights + of_rows * weight_stride + heads).to(tl.float32)
    while slot >= 0:  # the tokens of one sequence share a pass over its keys
        ends = tl.where(own_slots == slot, groups, 0)
        end, page_row = tl.max(ends), page_table + slot.to(tl.int64) * table_stride
        for done in range(start, end, tl.num_programs(0) * TILE_KEYS):
            index = done + tl.arange(0, TILE_KEYS)
            places = place_of(page_row, tl.minimum(index + 1, end) * GROUP - 1, PAGE_SIZE)
            key = tl.load(keys + places.to(tl.int64)[:, None] * SIZE + dims, dims < SIZE, other=0.0)
            products = tl.maximum(tl.dot(key, query, input_precision="ieee"), 0.0) * weight[None, :]
            scores = tl.sum(tl.reshape(products, (TILE_KEYS, TILE_TOKENS, TILE_HEADS)), 2)
            bits = scores.to(tl.int32, bitcast=True)
            ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
            cells = ranks + tokens[None, :] * room + index[:, None]
            tl.store(cells, ordered, index[:, None] < ends[None, :])
        own_slots = tl.where(own_slots == slot, -1, own_slots)
        slot = tl.max(own_slots)


@jit()
def _threshold(
    ranks: tl.tensor, count: tl.tensor, BEST: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The least rank that is taken, and how many of those that equal it. A pass finds two bits."""
    LEAST: tl.constexpr = -0x7FFFFFFF - 1
    floor, step = tl.full((), LEAST, tl.int32), tl.full((), 1 << 30, tl.int32)
    reached, beyond = count, count * 0  # how many reach the floor, and how many the range's end
    while (step > 0) & (reached > BEST):
        low = floor + step
        middle = low + step
        high = middle + step
        lows = tl.zeros((BLOCK,), tl.int32)
        middles, highs = lows, lows
        for done in range(0, count, BLOCK):
            index = done + tl.arange(0, BLOCK)
            values = tl.load(ranks + index, index < count, other=LEAST)
            lows += (values >= low).to(tl.int32)
            middles += (values >= middle).to(tl.int32)
            highs += (values >= high).to(tl.int32)
        to_low, to_middle, to_high = tl.sum(lows), tl.sum(middles), tl.sum(highs)
        if to_high >= BEST:
            floor, reached = high, to_high
        elif to_middle >= BEST:
            floor, reached, beyond = middle, to_middle, to_high
        elif to_low >= BEST:
            floor, reached, beyond = low, to_low, to_middle
        else:
            beyond = to_low
        step >>= 2
    return floor, tl.where(reached > BEST, BEST - beyond, BEST)


@jit("table_stride")
def _select(
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    ranks: tl.tensor,
    out: tl.tensor,
    table_stride: tl.tensor,
    room: tl.tensor,
    GROUP: tl.constexpr,
    BEST: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    slot, length = tl.load(slots + token), tl.load(positions + token) + 1
    if slot < 0:
        return
    groups, page_row = length // GROUP, page_table + slot.to(tl.int64) * table_stride
    ranks, out = ranks + token * room, out + token.to(tl.int64) * (BEST * GROUP + GROUP - 1)
    floor, most_ties = _threshold(ranks, groups, BEST, BLOCK)
    betters, ties = groups * 0, groups * 0
    for done in range(0, groups, BLOCK):
        index = done + tl.arange(0, BLOCK)
        values = tl.load(ranks + index, (index < groups) & (groups > BEST), other=0)
        is_better, is_tie = (
            (index < groups) & (values > floor),
            (index < groups) & (values == floor),
        )
        flags = is_better.to(tl.int32) + (is_tie.to(tl.int32) << 16)
        before, total = tl.cumsum(flags, 0) - flags, tl.sum(flags)
        tied = ties + (before >> 16)
        taken = is_better | (is_tie & (tied < most_ties))
        cells = out + (betters + (before & 0xFFFF) + tl.minimum(tied, most_ties)) * GROUP
        for member in tl.static_range(GROUP):
            read = tl.minimum(index, groups - 1) * GROUP + member
            tl.store(cells + member, place_of(page_row, read, PAGE_SIZE), taken)
        betters, ties = betters + (total & 0xFFFF), ties + (total >> 16)
    if GROUP > 1:
        members = tl.arange(0, TILE_GROUP)
        tail = groups * GROUP + members
        places = place_of(page_row, tl.minimum(tail, length - 1), PAGE_SIZE)
        tl.store(out + tl.minimum(groups, BEST) * GROUP + members, places, tail < length)
