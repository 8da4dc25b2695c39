"""A packed matrix's values, a tile at a time. `layout.unpacked` is the reference."""

from __future__ import annotations

import torch
from torch import Tensor

from inspan.kernels.packed.layout import Packed
from inspan.kernels.packed.planes import (
    factors,
    load_factors,
    load_words,
    operand,
    tiny_levels,
)
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, tl

_TILE_ROWS, _TILE_COLUMNS = 8, 512


def unpack_rows(matrix: Packed, first: int, count: int, dtype: torch.dtype) -> Tensor:
    columns = matrix.shape[1]
    out = matrix.codes.new_empty(count, columns, dtype=dtype)
    planes, packing = operand(matrix)
    grid = ceil_div(count, _TILE_ROWS), ceil_div(columns, _TILE_COLUMNS)
    launch(_unpack, grid, planes, out, first, count, columns, packing, _TILE_ROWS, _TILE_COLUMNS)
    return out


@jit()
def unpack_tile(
    planes: tl.tuple,
    row: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    PACKING: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """WIDTH columns from `start`, of the rows [n, 1], in float32. Those past the end are zero."""
    LOW: tl.constexpr = PACKING.low_bits
    # Loads get their third axis first. Added later, it would be spread over the threads.
    row = row[:, :, None]
    levels = _load_levels(planes[0], row, start, columns, LOW, PACKING, WIDTH)
    if PACKING.high_bits:
        high = _load_levels(planes[1], row, start, columns, PACKING.high_bits, PACKING, WIDTH)
        levels += high * 2**LOW
    group = start // PACKING.group + tl.arange(0, WIDTH // PACKING.group)[None, :, None]
    loaded = load_factors(planes, row, group, columns, PACKING)
    multiplier, offset = factors(planes, loaded, PACKING)
    return tl.reshape(levels * (multiplier * 2.0**49) - offset, (row.shape[0], WIDTH))


@jit()
def _load_levels(
    plane: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    BITS: tl.constexpr,
    PACKING: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[rows, groups, group], times 2⁻⁴⁹."""
    word = start // 32 * BITS + tl.arange(0, WIDTH // 32 * BITS)[None, :, None]
    words = load_words(plane, row, word, columns, BITS)
    place = tl.arange(0, 32 // BITS)[None, None, :] * BITS
    tiny, power = tiny_levels(words, place, BITS, PACKING)
    return tl.reshape(tiny * power, (row.shape[0], WIDTH // PACKING.group, PACKING.group))


@jit("first", "count")
def _unpack(
    planes: tl.tuple,
    out: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    PACKING: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), count - 1).to(tl.int64)[:, None]
    start = tl.program_id(1) * WIDTH
    values = unpack_tile(planes, first + row, start, columns, PACKING, WIDTH)
    column = start + tl.arange(0, WIDTH)[None, :]
    await_inputs(OVERLAP)
    tl.store(out + row * columns + column, values, column < columns)
