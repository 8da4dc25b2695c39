"""The loop of one token's product with a packed matrix. `matvec` has what comes around it.

At four bits a card has time for about five instructions a weight. So a weight takes one mask and
one multiply-add: its power of two goes into the input, once for all rows, and its scale into a sum.

Tensors are [rows, units, n]. A thread has one unit of 32 columns, in every row of the tile.
"""

from __future__ import annotations

from inspan.kernels.norm import gain_of
from inspan.kernels.packed.look_up import looked_up
from inspan.kernels.packed.planes import factors, load_factors, load_units, pick, tiny_levels
from inspan.kernels.toolchain import await_inputs, jit, load_runs, tl


@jit()
def packed_row_sums(
    x: tl.tensor,
    planes: tl.tuple,
    rows: tl.tensor,
    gain: tl.tensor,
    PLUS_ONE: tl.constexpr,
    PACKING: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tl.tuple:
    UNITS: tl.constexpr = TILE_COLUMNS // 32
    GROUPS: tl.constexpr = 32 // PACKING.group
    LOW: tl.constexpr = PACKING.low_bits
    HIGH: tl.constexpr = PACKING.high_bits
    unit, row = tl.arange(0, UNITS)[None, :, None], rows[:, None, None]
    eight = tl.arange(0, 8)[None, None, :]

    loaded = _load(planes, row, 0, COLUMNS, UNITS, PACKING)
    await_inputs(OVERLAP)
    products = tl.zeros((rows.shape[0], UNITS), tl.float32)
    squares = tl.zeros((1, UNITS), tl.float32)
    for start in range(0, COLUMNS // 32, UNITS):
        ahead = _load(planes, row, start + UNITS, COLUMNS, UNITS, PACKING)
        found = looked_up(planes, loaded, PACKING)
        multipliers, offsets = factors(planes, found[3], PACKING)
        multipliers, offsets = _by_unit(multipliers, UNITS), _by_unit(offsets, UNITS)
        inside = unit + start < COLUMNS // 32
        for group in tl.static_range(GROUPS):
            dots = tl.zeros((rows.shape[0], UNITS), tl.float32)
            total = tl.zeros((1, UNITS), tl.float32)
            for piece in tl.static_range(group * 4 // GROUPS, (group + 1) * 4 // GROUPS):
                column = (unit + start) * 32 + piece * 8 + eight
                inputs = load_runs(x, column, inside).to(tl.float32)
                if gain is not None:
                    squares += tl.sum(inputs * inputs, 2)
                    inputs *= gain_of(load_runs(gain, column, inside), PLUS_ONE)
                total += tl.sum(inputs, 2)
                words = found[1] if LOW == 8 and piece >= 2 else found[0]
                dots = _add_piece(dots, words, inputs, piece, LOW, PACKING)
                if HIGH:
                    dots = _add_piece(dots, found[2], inputs * 2**LOW, piece, HIGH, PACKING)
            products += dots * pick(multipliers, group)
            if PACKING.levels == "whole":  # no others have offsets
                products -= total * 2.0**-49 * pick(offsets, group)
        loaded = ahead
    return products * 2.0**49, squares


@jit()
def _load(
    planes: tl.tuple,
    row: tl.tensor,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
    UNITS: tl.constexpr,
    PACKING: tl.constexpr,
) -> tl.tuple:
    """Where every unit has a factor of its own, a thread loads several and shares them out."""
    ALL: tl.constexpr = COLUMNS // 32
    IS_PLAIN: tl.constexpr = planes[5] is None or PACKING.block < 256
    HAS_RUNS: tl.constexpr = PACKING.group == 32 and (PACKING.block == 32 or not IS_PLAIN)
    LONGEST: tl.constexpr = (row.shape[0] | ALL) & -(row.shape[0] | ALL)  # that divides both
    RUN: tl.constexpr = LONGEST if HAS_RUNS and not PACKING.keys else 1
    unit = start + tl.arange(0, UNITS)[None, :, None]
    low, more, high, _ = load_units(planes, row, unit, unit < ALL, COLUMNS, PACKING)
    unit = start + tl.arange(0, UNITS // RUN)[None, :, None] * RUN
    return low, more, high, load_factors(planes, row, unit, unit < ALL, COLUMNS, PACKING, RUN)


@jit()
def _by_unit(values: tl.tensor, UNITS: tl.constexpr) -> tl.tensor:
    return tl.reshape(values, (values.shape[0], UNITS, values.numel // values.shape[0] // UNITS))


@jit()
def _add_piece(
    dots: tl.tensor,
    words: tl.tensor,
    inputs: tl.tensor,
    PIECE: tl.constexpr,
    BITS: tl.constexpr,
    PACKING: tl.constexpr,
) -> tl.tensor:
    """Adds the products of a unit's eight columns from 8 × PIECE, times 2⁻⁴⁹."""
    eight = tl.arange(0, 8)[None, None, :]
    FIRST: tl.constexpr = PIECE * BITS // 4 % 4
    word = pick(words, FIRST)[:, :, None]
    if BITS == 8:
        word = tl.where(eight < 4, word, pick(words, FIRST + 1)[:, :, None])
    tiny, power = tiny_levels(word, (PIECE * 8 + eight) * BITS % 32, BITS, PACKING)
    terms = tiny * (inputs * power)
    # Adding to the first term, and not to the sum, makes every term one multiply-add.
    return tl.sum(tl.where(eight == 0, terms + dots[:, :, None], terms), 2)
