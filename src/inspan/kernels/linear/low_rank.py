"""Adding LoRA's B(Ax) to a product, where each token may have another adapter.

The host sorts a step's tokens into tiles of one adapter each. One kernel makes Ax for every tile,
and a second adds B times that and applies the activation, which the product had to leave out.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inspan.core.model.spec import Activation
from inspan.kernels.linear import activation as activations
from inspan.kernels.linear.activation import activate, gate_with
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, padded, target, tl

_FEW_TOKENS, _MANY_TOKENS = 256, 1024


class LowRank(NamedTuple):
    """Every adapter slot's factors for one product. Each of its parts has an A of its own."""

    a: Tensor  # [slots, parts, rank, inputs]
    b: Tensor  # [slots, outputs, rank], times the adapter's scale. Its slots lie as far apart
    sizes: tuple[int, ...]  # the outputs of each part


@dataclass
class AdapterTiles:
    """A row is an adapter's slot, its rank, and some tokens, with -1 for padding.

    Every token is in one tile. Those without an adapter have the rank 0.
    """

    table: Tensor

    @cached_property
    def groups(self) -> list[tuple[int, int, Tensor]]:
        """Each adapter's slot, rank and tokens. This waits for the device."""
        table, groups = self.table, []
        for slot, rank in table[table[:, 1] > 0, :2].unique(dim=0).tolist():
            tokens = table[(table[:, 0] == slot) & (table[:, 1] > 0), 2:]
            groups.append((slot, rank, tokens[tokens >= 0].long()))
        return groups


class _Tile(NamedTuple):
    columns: int
    steps: int  # how many runs of those columns a program takes
    outputs: int
    expand_warps: int


def held_rank(rank: int) -> int:
    """What the factors are padded to, with zeros."""
    return 16 if rank <= 16 else ceil_div(rank, 32) * 32


def sort_into_tiles(slots: NDArray[np.int32], ranks: NDArray[np.int32]) -> NDArray[np.int32]:
    """The table for tokens with these adapter slots, or -1. Its shape follows from the lengths."""
    size = 16 if len(slots) <= _FEW_TOKENS else 64
    count = min(len(slots), (len(slots) + (len(ranks) + 1) * (size - 1)) // size)
    heads, tokens = np.zeros((count, 2), np.int32), np.full(count * size, -1, np.int32)
    done = 0
    for slot in np.unique(slots):
        own = np.flatnonzero(slots == slot)
        tokens[done * size :][: len(own)] = own
        first, done = done, done + ceil_div(len(own), size)
        if slot >= 0:
            heads[first:done] = slot, ranks[slot]
    return np.hstack([heads, tokens.reshape(count, size)])


def reference(
    x: Tensor,
    out: Tensor,
    factors: LowRank,
    tiles: AdapterTiles,
    gated: bool = False,
    activation: Activation | None = None,
) -> Tensor:
    """`out` is the plain product, and is changed. Without an activation it may be in parts."""
    first = out[0] if out.ndim == 3 else out
    for slot, rank, tokens in tiles.groups:
        shrunk = x[tokens] @ factors.a[slot, :, :rank].mT
        parts = zip(shrunk, factors.b[slot, :, :rank].split(factors.sizes), strict=True)
        first.index_add_(0, tokens, torch.cat([h @ b.T for h, b in parts], 1).to(out.dtype))
    function = activations.chosen(activation, gated)
    return activations.reference(out, function, gated) if function else out


def add_low_rank(
    x: Tensor,
    out: Tensor,
    factors: LowRank,
    tiles: AdapterTiles,
    gated: bool = False,
    activation: Activation | None = None,
) -> Tensor:
    (a, b, sizes), table = factors, tiles.table
    (_, parts, rank, columns), tile_tokens = a.shape, table.shape[1] - 2
    tile = _tile_for(len(x), columns, tile_rank := min(rank, 32), x.itemsize)
    splits = ceil_div(columns, tile.columns * tile.steps)
    shrunk = x.new_empty(len(table), splits, parts, tile_tokens, rank, dtype=torch.float32)
    shape = {
        "PARTS": parts,
        "RANK": rank,
        "SPLITS": splits,
        "TILE_TOKENS": tile_tokens,
        "TILE_RANK": tile_rank,
    }
    launch(
        _shrink,
        (parts * rank // tile_rank, splits, len(table)),
        *(x, a, table, shrunk, x.stride(0), a.stride(0)),
        **shape,
        COLUMNS=columns,
        STEPS=tile.steps,
        TILE_COLUMNS=tile.columns,
        num_stages=2 if tile.steps < 4 or len(x) <= _FEW_TOKENS else 3,
    )
    result = out.new_empty(len(x), sizes[0]) if gated else out
    written = sizes[:1] if gated else sizes
    launch(
        _expand,
        (sum(ceil_div(size, tile.outputs) for size in written), len(table)),
        *(shrunk, b, table, out, result, b.stride(0)),
        **shape,
        SIZES=written,
        WIDTH=sum(sizes),
        FUNCTION=activations.chosen(activation, gated),
        GATED=gated,
        TILE_OUTPUTS=tile.outputs,
        num_warps=tile.expand_warps,
        num_stages=1,
    )
    return result


def _tile_for(tokens: int, columns: int, rank: int, itemsize: int) -> _Tile:
    """A few tokens are bound by latency, so each program makes a single round of loads."""
    if tokens <= _FEW_TOKENS:
        values = 2048 if target().rdna else 16384 if target().hopper else 8192  # of A
        most_splits = 8 if target().rdna else 32
        width = max(min(values // rank // (1 if itemsize == 2 else 4), padded(columns)), 16)
        return _Tile(width, ceil_div(columns, width * most_splits), 128, 4)
    width = (128 if target().rdna else 256) // itemsize
    return _Tile(width, ceil_div(columns, width * (4 if tokens <= _MANY_TOKENS else 1)), 128, 8)


@jit()
def _read_tile(table: tl.tensor, index: tl.tensor, TILE_TOKENS: tl.constexpr) -> tl.tuple:
    row = table + index * (2 + TILE_TOKENS)
    tokens = tl.load(row + 2 + tl.arange(0, TILE_TOKENS))
    return tl.load(row).to(tl.int64), tl.load(row + 1), tokens.to(tl.int64)[:, None]


@jit()
def _shrink(
    x: tl.tensor,
    a: tl.tensor,
    table: tl.tensor,
    shrunk: tl.tensor,
    x_stride: tl.tensor,
    slot_stride: tl.tensor,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_RANK: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    part, first = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS * TILE_RANK
    split, tile = tl.program_id(1), tl.program_id(2)
    slot, rank, token = _read_tile(table, tile, TILE_TOKENS)
    if first >= rank:
        await_inputs(OVERLAP)
        return
    own = first + tl.arange(0, TILE_RANK)
    column = split * STEPS * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    rows = a + slot * slot_stride + (part * RANK + own[:, None]) * COLUMNS + column
    inputs = x + token * x_stride + column

    right = tl.load(rows, column < COLUMNS, other=0.0)
    await_inputs(OVERLAP)
    left = tl.load(inputs, (token >= 0) & (column < COLUMNS), other=0.0)
    total = tl.dot(left, tl.trans(right), input_precision="ieee")
    if STEPS > 1:
        for start in range(TILE_COLUMNS, STEPS * TILE_COLUMNS, TILE_COLUMNS):
            inside = column + start < COLUMNS
            right = tl.load(rows + start, inside, other=0.0)
            left = tl.load(inputs + start, (token >= 0) & inside, other=0.0)
            total = tl.dot(left, tl.trans(right), total, input_precision="ieee")
    shrunk += ((tile * SPLITS + split) * PARTS + part) * TILE_TOKENS * RANK
    tl.store(shrunk + tl.arange(0, TILE_TOKENS)[:, None] * RANK + own[None, :], total, token >= 0)


@jit()
def _expand(
    shrunk: tl.tensor,
    b: tl.tensor,
    table: tl.tensor,
    plain: tl.tensor,
    out: tl.tensor,
    slot_stride: tl.tensor,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_RANK: tl.constexpr,
    SIZES: tl.constexpr,
    WIDTH: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    tile = tl.program_id(1)
    slot, rank, token = _read_tile(table, tile, TILE_TOKENS)
    if (rank == 0) if FUNCTION is None else (tl.max(token) < 0):
        await_inputs(OVERLAP)
        return
    # No tile of outputs lies across two parts.
    part, start, stop = 0, tl.program_id(0) * TILE_OUTPUTS, SIZES[0]
    for later in tl.static_range(1, len(SIZES)):
        is_later = start >= stop
        start -= tl.where(is_later, -SIZES[later - 1] & (TILE_OUTPUTS - 1), 0)  # its padding
        part, stop = tl.where(is_later, later, part), tl.where(is_later, stop + SIZES[later], stop)
    output = start + tl.arange(0, TILE_OUTPUTS)
    rows = b + slot * slot_stride + output[:, None] * RANK + tl.arange(0, TILE_RANK)[None, :]
    in_rows, inside = (output < stop)[:, None] & (rank > 0), (token >= 0) & (output < stop)[None, :]
    shrunk += (tile * SPLITS * PARTS + part) * TILE_TOKENS * RANK
    shrunk += tl.arange(0, TILE_TOKENS)[:, None] * RANK + tl.arange(0, TILE_RANK)[None, :]
    in_shrunk = (token >= 0) & (rank > 0)
    PART: tl.constexpr = TILE_TOKENS * RANK

    right = tl.load(rows, in_rows, other=0.0)
    if GATED:
        up_right = tl.load(rows + WIDTH // 2 * RANK, in_rows, other=0.0)
    await_inputs(OVERLAP)
    plain += token * WIDTH + output[None, :]
    result = tl.load(plain, inside, other=0.0)
    if GATED:
        up = tl.load(plain + WIDTH // 2, inside, other=0.0)
    result += _addend(shrunk, in_shrunk, right, rows, in_rows, rank, RANK, SPLITS, PARTS * PART)
    if GATED:
        shrunk, rows = shrunk + PART, rows + WIDTH // 2 * RANK
        up += _addend(shrunk, in_shrunk, up_right, rows, in_rows, rank, RANK, SPLITS, PARTS * PART)
        result = gate_with(result, up, FUNCTION)
    elif FUNCTION is not None:
        result = activate(result, FUNCTION)
    tl.debug_barrier()  # every thread has read the old value before one replaces it
    tl.store(out + token * (WIDTH // 2 if GATED else WIDTH) + output[None, :], result, inside)


@jit()
def _addend(
    shrunk: tl.tensor,
    in_shrunk: tl.tensor,
    right: tl.tensor,
    rows: tl.tensor,
    in_rows: tl.tensor,
    rank: tl.tensor,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_STRIDE: tl.constexpr,
) -> tl.tensor:
    """`right` is B's first tile, which was loaded while the inputs were awaited."""
    TILE_RANK: tl.constexpr = right.shape[1]
    left = _sum_of_splits(shrunk, in_shrunk, SPLITS, SPLIT_STRIDE).to(right.dtype)
    total = tl.dot(left, tl.trans(right), input_precision="ieee")
    if RANK > TILE_RANK:
        for first in range(TILE_RANK, rank, TILE_RANK):
            right = tl.load(rows + first, in_rows, other=0.0)
            left = _sum_of_splits(shrunk + first, in_shrunk, SPLITS, SPLIT_STRIDE).to(right.dtype)
            total = tl.dot(left, tl.trans(right), total, input_precision="ieee")
    return total


@jit()
def _sum_of_splits(
    cells: tl.tensor, inside: tl.tensor, SPLITS: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    total = tl.load(cells, inside, other=0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(cells + split * STRIDE, inside, other=0.0)
    return total
