"""What comes before the indexer's scores: its norms, the rope, and the cache write."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels import norm as rms
from inspan.kernels.indexed.layout import IndexedLayout
from inspan.kernels.norm import Norm, gain_of
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, padded, tl

AXES = 3
_TILE_HEADS = 8


class IndexRope(NamedTuple):
    table: Tensor  # [positions, width] in float32: cosines, then sines. So much of each head turns
    interleaved: bool  # whether neighbours turn together, or the two halves
    key_norm: Norm
    query_norm: Norm | None = None  # of the same kind as the keys'
    axes: Tensor | None = None  # [width / 2] in int32: which of a token's positions a pair follows
    group: int = 1


class IndexCache(NamedTuple):
    """A group's key is its tokens' mean, after the norm, and turned to the first one's position.

    It lies in the place of the group's last token. The others keep their own keys as they came,
    so a draft that ends a group can be taken back.
    """

    keys: Tensor  # [pages, page size, size]
    positions: Tensor | None = None  # [pages, page size, AXES]: on the rope, if there are groups


def reference(
    queries: Tensor, keys: Tensor, layout: IndexedLayout, rope: IndexRope, cache: IndexCache
) -> Tensor:
    """Cache `keys`, and return the `queries` turned: [tokens, heads, size]."""
    pairs, page_size = rope.table.shape[1] // 2, cache.keys.shape[1]
    axes = layout.slots.new_zeros(pairs) if rope.axes is None else rope.axes

    def turn(x: Tensor, positions: Tensor, norm: Norm | None) -> Tensor:
        x = rms.reference(x.float(), None, norm) if norm else x.float().clone()
        rows = positions[:, axes.repeat(2)].long().clamp(0, len(rope.table) - 1)
        cos, sin = rope.table.gather(0, rows)[:, None].chunk(2, dim=-1)
        turning = x[..., : 2 * pairs]
        low, high = (turning[..., ::2], turning[..., 1::2])
        if not rope.interleaved:
            low, high = turning.chunk(2, dim=-1)
        low[:], high[:] = low * cos - high * sin, high * cos + low * sin
        return x.to(queries.dtype)

    own = layout.rope_positions.view(len(keys), -1).expand(-1, AXES)
    real, stored = layout.slots >= 0, cache.keys.flatten(0, 1)
    stored[layout.slot_mapping[real]] = keys[real]
    ends = real & ((layout.positions + 1) % rope.group == 0)
    members = layout.positions[ends, None] + torch.arange(1 - rope.group, 1, device=keys.device)
    pages = layout.page_table[layout.slots[ends, None], members // page_size]
    places, firsts = pages * page_size + members % page_size, own[ends]
    if cache.positions is not None:
        cache.positions.flatten(0, 1)[layout.slot_mapping[real]] = own[real]
        firsts = cache.positions.flatten(0, 1)[places[:, 0]]
    means = stored[places].float().mean(1, keepdim=True)
    stored[places[:, -1]] = turn(means, firsts, rope.key_norm)[:, 0]
    return turn(queries, own, rope.query_norm)


def store_index(
    queries: Tensor, keys: Tensor, layout: IndexedLayout, rope: IndexRope, cache: IndexCache
) -> Tensor:
    tokens, heads, size = queries.shape
    out, norm = queries.new_empty(queries.shape), rope.key_norm
    assert queries.stride(1) == size or heads == 1
    launch(
        _store_index,
        (tokens, 1 + ceil_div(heads, _TILE_HEADS)),
        *(queries, keys, layout.slots, layout.positions, layout.rope_positions, layout.page_table),
        *(rope.table, rope.axes, rope.query_norm.weight if rope.query_norm else None),
        *(norm.weight, norm.bias, norm.eps, *cache, out),
        *(queries.stride(0), keys.stride(0), layout.page_table.stride(0), len(rope.table)),
        PLUS_ONE=norm.plus_one,
        INTERLEAVED=rope.interleaved,
        GROUP=rope.group,
        HEADS=heads,
        SIZE=size,
        PAIRS=rope.table.shape[1] // 2,
        GIVEN_AXES=layout.rope_positions.numel() // tokens,
        AXES=AXES,
        PAGE_SIZE=cache.keys.shape[1],
        TILE_HEADS=_TILE_HEADS,
        TILE_DIMS=padded(size),
    )
    return out


@jit()
def _both(vectors: tl.tensor, dims: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Each value, and the one that it turns with."""
    own = tl.load(vectors + dims[0], inside, other=0.0).to(tl.float32)
    return own, tl.load(vectors + dims[1], inside, other=0.0).to(tl.float32)


@jit()
def _normed(
    values: tl.tensor,
    dims: tl.tensor,
    gains: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    PLUS_ONE: tl.constexpr,
) -> tl.tensor:
    own, other = values
    inside = dims[0] < SIZE
    if bias is not None:
        mean = tl.sum(own, 1, keep_dims=True) / SIZE
        own, other = tl.where(inside, own - mean, 0.0), other - mean
    scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + eps)
    own_gain, other_gain = _both(gains, dims, inside)
    own *= scale * gain_of(own_gain, PLUS_ONE)
    other *= scale * gain_of(other_gain, PLUS_ONE)
    if bias is not None:
        own_bias, other_bias = _both(bias, dims, inside)
        own, other = own + own_bias, other + other_bias
    return own, other


@jit()
def _turned(
    values: tl.tensor, dims: tl.tensor, angles: tl.tensor, PAIRS: tl.constexpr
) -> tl.tensor:
    turns = dims[0] < 2 * PAIRS
    cos, sin = tl.load(angles, turns, other=1.0), tl.load(angles + PAIRS, turns, other=0.0)
    return values[0] * cos + values[1] * tl.where(dims[0] < dims[1], -sin, sin)


@jit()
def place_of(page_row: tl.tensor, positions: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(page_row + positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE


@jit("table_stride", "table_rows")
def _store_index(
    queries: tl.tensor,
    keys: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    rope_positions: tl.tensor,
    page_table: tl.tensor,
    table: tl.tensor,
    axes: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    key_bias: tl.tensor,
    eps: tl.tensor,
    cache: tl.tensor,
    cached_positions: tl.tensor,
    out: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    table_stride: tl.tensor,
    table_rows: tl.tensor,
    PLUS_ONE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    GIVEN_AXES: tl.constexpr,
    AXES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A token's first program takes its key, and the others its queries."""
    token, index = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_DIMS)[None, :]
    turns, in_head = index < 2 * PAIRS, index < SIZE
    pairs = index // 2 if INTERLEAVED else index % PAIRS
    partners = index ^ 1 if INTERLEAVED else (index + PAIRS) % (2 * PAIRS)
    dims = index, tl.where(turns, partners, index)
    axis = index * 0 if axes is None else tl.load(axes + pairs, turns, other=0)
    own_positions = rope_positions + token * GIVEN_AXES
    rows = tl.load(own_positions + axis % GIVEN_AXES)
    slot, position = tl.load(slots + token), tl.load(positions + token)
    await_inputs(OVERLAP)

    if tl.program_id(1) > 0:
        heads = (tl.program_id(1) - 1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
        inside = in_head & (heads < HEADS)
        query = _both(queries + token * query_stride + heads * SIZE, dims, inside)
        if query_gains is not None:
            query = _normed(query, dims, query_gains, None, eps, SIZE, PLUS_ONE)
        turned = _turned(query, dims, table + rows.to(tl.int64) * (2 * PAIRS) + pairs, PAIRS)
        tl.store(out + (token * HEADS + heads) * SIZE + index, turned, inside)
    elif slot >= 0:
        page_row = page_table + slot.to(tl.int64) * table_stride
        place = place_of(page_row, position, PAGE_SIZE).to(tl.int64)
        own, other = _both(keys + token * key_stride, dims, in_head)
        if GROUP > 1:
            each = tl.arange(0, 4)
            given = tl.load(own_positions + each % GIVEN_AXES)
            tl.store(cached_positions + place * AXES + each, given, each < AXES)
        if (position + 1) % GROUP == 0:
            for back in tl.static_range(1, GROUP):
                # Another program is storing a token of this step, so that is read where it came.
                if tl.load(slots + token - back, token >= back, other=-1) == slot:
                    earlier = _both(keys + (token - back) * key_stride, dims, in_head)
                    rows = tl.load(own_positions - back * GIVEN_AXES + axis % GIVEN_AXES)
                else:
                    old = place_of(page_row, position - back, PAGE_SIZE).to(tl.int64)
                    earlier = _both(cache + old * SIZE, dims, in_head)
                    rows = tl.load(cached_positions + old * AXES + axis)
                own, other = own + earlier[0], other + earlier[1]
            rows = tl.minimum(tl.maximum(rows, 0), table_rows - 1)  # a warm-up reads garbage
            mean = own / GROUP, other / GROUP
            key = _normed(mean, dims, key_gains, key_bias, eps, SIZE, PLUS_ONE)
            own = _turned(key, dims, table + rows.to(tl.int64) * (2 * PAIRS) + pairs, PAIRS)
        tl.store(cache + place * SIZE + index, own, in_head)
