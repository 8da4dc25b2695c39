"""A packed matrix's values, a tile at a time. `layout.unpacked` is the reference."""

from __future__ import annotations

import torch
from torch import Tensor

from inspan.kernels.packed.layout import Packed
from inspan.kernels.packed.look_up import looked_up
from inspan.kernels.packed.planes import (
    factors,
    load_units,
    low_words,
    operand,
    repeated,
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
    unit = start // 32 + tl.arange(0, WIDTH // 32)[None, :, None]
    loaded = load_units(planes, row[:, :, None], unit, unit < columns // 32, columns, PACKING)
    return tl.reshape(scaled_values(planes, loaded, PACKING, tl.float32), (row.shape[0], WIDTH))


@jit()
def scaled_values(
    planes: tl.tuple, loaded: tl.tuple, PACKING: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The 32 values of each of `load_units`' units. In bfloat16, they are times 2⁻⁴⁹."""
    LOW: tl.constexpr = PACKING.low_bits
    loaded = looked_up(planes, loaded, PACKING)
    multiplier, offset = factors(planes, loaded[3], PACKING)
    # RDNA would round to bfloat16 in software. Cutting off a value that is a little too large errs
    # by 0.7 of the last place at most, and by nothing on average.
    SCALE: tl.constexpr = 1.0027 if tl.bfloat16 == DTYPE else 2.0**49
    multiplier = repeated(multiplier * SCALE, 32)
    values = -repeated(offset * (SCALE * 2.0**-49), 32) if PACKING.levels == "whole" else -0.0
    values = _add_plane(values, low_words(loaded, LOW), multiplier, LOW, PACKING, DTYPE)
    if PACKING.high_bits:
        values = _add_plane(
            values, loaded[2], multiplier * 2**LOW, PACKING.high_bits, PACKING, DTYPE
        )
    if tl.bfloat16 == DTYPE:
        values = (values.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    return values.to(DTYPE)


@jit()
def _add_plane(
    values: tl.tensor,
    words: tl.tensor,
    multiplier: tl.tensor,
    BITS: tl.constexpr,
    PACKING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    place = tl.arange(0, 32)[None, None, :] * BITS % 32
    tiny, power = tiny_levels(repeated(words, 32), place, BITS, PACKING)
    if tl.bfloat16 == DTYPE:  # the codes at one place of their words share the second product
        values += tiny * (power * multiplier)
    else:
        values += tiny * power * multiplier
    return values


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
