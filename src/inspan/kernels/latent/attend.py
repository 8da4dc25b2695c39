"""Causal attention over cached latents.

All heads read the same keys, so the rows of a tile are the heads of one token, and in a prompt go
on to those of the next. The work lists are those of ordinary attention with one KV head.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels import fp8
from inspan.kernels.attention.decode_attention import merge_pieces
from inspan.kernels.attention.paged_cache import AttentionLayout, WorkLists
from inspan.kernels.attention.pieces import cut_budget, plan_pieces
from inspan.kernels.fp8 import widen
from inspan.kernels.step import Step, cut_rows, read_row
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, padded, target, tl

_PART_TOKENS = 32  # a multiple of every tile's rows, so a whole part of a prompt fills its tiles


class Tile(NamedTuple):
    rows: int
    keys: int
    chunk: int  # if any, scores are summed over so many dimensions at a time, and no query is held
    threads: int
    stages: int


def tile_for(rows: int, value_bytes: int) -> Tile:
    """A latent has 512 values, so beside 16 queries 64 KB hold very few keys."""
    if target().hopper and value_bytes == 2:
        return Tile(16, 32, 0, 128, 5) if rows <= 16 else Tile(32, 64, 0, 256, 5)
    return Tile(16, 16, 64, 256, 1)


def reference(
    absorbed: Tensor, rotary: Tensor, cache: Tensor, layout: AttentionLayout, scale: float
) -> Tensor:
    """Each head's mean of the latents: [tokens, heads, latent size], as `absorbed` is.

    A query is its `absorbed` part and then its `rotary` one. The step's keys are in the cache.
    """
    _, heads, size = absorbed.shape
    out, queries = absorbed.new_zeros(absorbed.shape), torch.cat([absorbed, rotary], dim=2)
    stored = fp8.as_bytes(cache) if cache.itemsize == 1 else cache
    for first, count, slot, start in layout.rows.tolist():
        if not count:
            continue
        end, tokens = start + count, slice(first, first + count)
        pages = layout.page_table[slot, : ceil_div(end, cache.shape[1])]
        keys = stored[pages].view(cache.dtype).flatten(0, 1)[:end].to(queries.dtype)
        positions = torch.arange(end, device=out.device)
        visible = positions <= positions[start:, None, None]
        # The keys are read once for each index of the outer axis, so that is the shorter one.
        outer = int(heads < count)
        own, visible = (x.transpose(0, outer)[None] for x in (queries[tokens], visible))
        keys = keys.expand(1, own.shape[1], -1, -1)
        mixed = torch.nn.functional.scaled_dot_product_attention(
            own, keys, keys, visible, scale=scale
        )
        out[tokens] = mixed[0, ..., :size].transpose(0, outer)
    return out


def plan_latents(step: Step, heads: int, dtype: torch.dtype, processors: int) -> WorkLists:
    """With no `processors` to fill, no context is cut."""
    tiles = ceil_div(heads, tile_for(heads, dtype.itemsize).rows)
    budget = cut_budget(processors, tiles) if processors else 1
    pieces, merges = plan_pieces(step.decoding_slots, step.positions, budget)
    return WorkLists(pieces, merges, cut_rows(step.prompts, _PART_TOKENS, len(step.tokens)))


def latent_attention(
    absorbed: Tensor, rotary: Tensor, cache: Tensor, layout: AttentionLayout, scale: float
) -> Tensor:
    _, heads, size = absorbed.shape
    out, work = absorbed.new_empty(absorbed.shape), layout.work_lists
    assert work and rotary.is_contiguous() and absorbed.stride(2) == 1
    stored = fp8.for_reading(cache) if cache.itemsize == 1 else cache
    tile_dims = max(padded(size), 16)

    def attend(items: Tensor, rows: int, *for_merging: Tensor | None) -> None:
        tile = tile_for(rows, absorbed.element_size())
        launch(
            _attend_to_latents,
            (ceil_div(rows, tile.rows), len(items)),
            *(absorbed, rotary, stored, layout.page_table, items, out, *for_merging),
            *(absorbed.stride(0) // size, absorbed.stride(1) // size, layout.page_table.stride(0)),
            SCALE=scale * math.log2(math.e),
            HEADS=heads,
            LATENT=size,
            ROTARY=rotary.shape[2],
            PAGE_SIZE=cache.shape[1],
            COLUMNS=items.shape[1],
            TILE_ROWS=tile.rows,
            TILE_KEYS=tile.keys,
            TILE_DIMS=tile_dims,
            TILE_ROTARY=max(padded(rotary.shape[2]), 16),
            CHUNK=tile.chunk,
            num_warps=target().warps(tile.threads),
            num_stages=tile.stages,
        )

    if len(work.pieces):
        room = len(work.pieces) if len(work.merges) else 1
        partials = out.new_empty(room, heads, size, dtype=torch.float32)
        log_totals = out.new_empty(room, heads, dtype=torch.float32)
        attend(work.pieces, heads, partials, log_totals)
    if len(work.merges):
        launch(
            merge_pieces,
            (heads, len(work.merges)),
            *(partials, log_totals, None, work.merges, out),
            HEADS=heads,
            HEAD_SIZE=size,
            TILE_PIECES=16,
            TILE_DIMS=tile_dims,
            BUNDLE=1,
        )
    if len(work.tiles):
        attend(work.tiles, heads * _PART_TOKENS, None, None)
    return out


@jit()
def _load(
    vectors: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Rows are never masked, which spills registers on RDNA. Spare ones repeat the last."""
    dims = first + tl.arange(0, COUNT)
    if SIZE % COUNT == 0:
        values = tl.load(vectors[:, None] + dims[None, :])
    else:
        values = tl.load(vectors[:, None] + dims[None, :], (dims < SIZE)[None, :], other=0.0)
    if values.dtype.primitive_bitwidth == 8:
        values = widen(values)
    return values.to(DTYPE)


@jit("token_stride", "head_stride", "table_stride")
def _attend_to_latents(
    absorbed: tl.tensor,
    rotary: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    items: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    token_stride: tl.tensor,  # of `absorbed`, in whole vectors
    head_stride: tl.tensor,
    table_stride: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
    TILE_ROTARY: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The `items` are pieces of decoding tokens if there are `partials`, else parts of prompts."""
    DTYPE: tl.constexpr = absorbed.dtype.element_ty
    SIZE: tl.constexpr = LATENT + ROTARY
    item = tl.program_id(1)
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    if partials is not None:
        piece = items + item * COLUMNS
        first, slot = tl.load(piece).to(tl.int64), tl.load(piece + 1).to(tl.int64)
        begin, end, was_cut = tl.load(piece + 2), tl.load(piece + 3), tl.load(piece + 4)
        real, rows = rows < HEADS, tl.minimum(rows, HEADS - 1)
        ends = tl.zeros_like(rows) + end
    else:
        first, count, slot, position = read_row(items, item)
        real, rows = rows < count * HEADS, tl.minimum(rows, count * HEADS - 1)
        ends = position + rows // HEADS + 1
        begin, end, was_cut = 0, tl.max(tl.where(real, ends, 0)), 0
    await_inputs(OVERLAP)
    if end == 0:
        return

    cells, page_row = first * HEADS + rows, page_table + slot * table_stride
    vectors = (first + rows // HEADS) * token_stride + (rows % HEADS).to(tl.int64) * head_stride
    queries = absorbed + vectors * LATENT
    turned = _load(rotary + cells * ROTARY, 0, TILE_ROTARY, ROTARY, DTYPE)
    if CHUNK == 0:
        query = _load(queries, 0, TILE_DIMS, LATENT, DTYPE)
    weighted = tl.zeros((TILE_ROWS, TILE_DIMS), tl.float32)
    top = tl.full((TILE_ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((TILE_ROWS,), tl.float32)
    for start in range(begin, end, TILE_KEYS):
        positions = start + tl.arange(0, TILE_KEYS)
        read = tl.minimum(positions, end - 1)
        if PAGE_SIZE % TILE_KEYS == 0:  # one wide address, as RDNA has no registers for one a key
            place = tl.load(page_row + start // PAGE_SIZE).to(tl.int64) * PAGE_SIZE
            keys = cache + place * SIZE + read % PAGE_SIZE * SIZE
        else:
            pages = tl.load(page_row + read // PAGE_SIZE)
            keys = cache + (pages.to(tl.int64) * PAGE_SIZE + read % PAGE_SIZE) * SIZE
        turned_keys = _load(keys + LATENT, 0, TILE_ROTARY, ROTARY, DTYPE)
        scores = tl.dot(turned, tl.trans(turned_keys), input_precision="ieee")
        if CHUNK == 0:
            latents = _load(keys, 0, TILE_DIMS, LATENT, DTYPE)
            scores = tl.dot(query, tl.trans(latents), scores, input_precision="ieee")
        else:
            for done in tl.range(0, LATENT, CHUNK, loop_unroll_factor=1):
                of_keys = tl.trans(_load(keys, done, CHUNK, LATENT, DTYPE))
                of_queries = _load(queries, done, CHUNK, LATENT, DTYPE)
                scores = tl.dot(of_queries, of_keys, scores, input_precision="ieee")
            latents = _load(keys, 0, TILE_DIMS, LATENT, DTYPE)
        scores = tl.where(positions[None, :] < ends[:, None], scores * SCALE, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        weighted = tl.dot(
            weights.to(DTYPE), latents, weighted * fade[:, None], input_precision="ieee"
        )
        top, total = new_top, total * fade + tl.sum(weights, 1)

    dims = tl.arange(0, TILE_DIMS)
    result, inside = weighted / total[:, None], real[:, None] & (dims < LATENT)[None, :]
    if was_cut == 0:
        tl.store(out + cells[:, None] * LATENT + dims[None, :], result, inside)
    elif partials is not None:
        own = item.to(tl.int64) * HEADS + rows
        tl.store(partials + own[:, None] * LATENT + dims[None, :], result, inside)
        tl.store(log_totals + own, top + tl.log2(total), real)
