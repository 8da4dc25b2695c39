"""A packed matrix's values, a tile at a time. `layout.unpacked` is the reference."""

from __future__ import annotations

import torch
from torch import Tensor

from inspan.kernels.packed.layout import Packed
from inspan.kernels.packed.planes import (
    factors,
    iq4_level,
    load_factors,
    load_words,
    operand,
    tiny_float,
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
    codes = _load_codes(planes[0], row, start, columns, LOW, WIDTH)
    if PACKING.high_bits:
        codes |= _load_codes(planes[1], row, start, columns, PACKING.high_bits, WIDTH) << LOW
    if PACKING.levels == "whole":
        levels = codes.to(tl.float32)
    elif PACKING.levels == "iq4":
        levels = iq4_level(codes)
    else:
        levels = tiny_float(codes << (32 - LOW), LOW) * 2.0 ** (120 if LOW == 8 else 126)

    GROUPS: tl.constexpr = WIDTH // PACKING.group
    group = start // PACKING.group + tl.arange(0, GROUPS)[None, :, None]
    loaded = load_factors(planes, row, group, columns, PACKING)
    multiplier, offset = factors(planes, loaded, PACKING)
    values = tl.reshape(levels, (row.shape[0], GROUPS, PACKING.group)) * multiplier
    return tl.reshape(values - offset, (row.shape[0], WIDTH))


@jit()
def _load_codes(
    plane: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    word = start // 32 * BITS + tl.arange(0, WIDTH // 32 * BITS)[None, :, None]
    words = load_words(plane, row, word, columns, BITS)
    shifts = tl.arange(0, 32 // BITS)[None, None, :] * BITS
    return tl.reshape((words >> shifts) & ((1 << BITS) - 1), (row.shape[0], WIDTH))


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
