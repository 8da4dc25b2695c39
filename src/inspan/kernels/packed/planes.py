"""Reading a packed matrix inside a kernel, which takes its planes as one tuple."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from inspan.kernels.packed import grids
from inspan.kernels.packed.layout import Matrix, Packed, Packing
from inspan.kernels.toolchain import jit, load_runs, target, tl


class KernelPacking(NamedTuple):
    """A `Packing` with its properties as fields, since Triton 3.8 hands a kernel nothing else.

    Up to `high_bits` it is of the codes that `looked_up` gives, and the rest is of what is stored.
    """

    bits: int
    block: int
    levels: str
    zero: int
    group: int
    low_bits: int
    high_bits: int
    stored_low: int
    stored_high: int
    extra_bytes: int = 0
    keys: int = 0  # from here on, a `Grid`
    key_bits: int = 0
    groups: int = 0
    step_bits: int = 0
    halvings: int = 0
    nudges: int = 0
    has_parity: bool = False


def kernel_packing(stored: Packing) -> KernelPacking:
    grid = stored.grid
    is_looked_up = grid or (stored.levels == "iq4" and target().capability)
    own = stored.looked_up if is_looked_up else stored
    rest = (grid.extra_bytes, *grid) if grid else ()
    return KernelPacking(
        *own, own.low_bits, own.high_bits, stored.low_bits, stored.high_bits, *rest
    )


def operand(weight: Matrix) -> tuple[Tensor | tuple[Tensor | None, ...], KernelPacking | None]:
    """A kernel's `weight` and its PACKING, which is None for a plain tensor."""
    if not isinstance(weight, Packed):
        return weight, None
    planes = weight.codes, weight.high, weight.scales, weight.floors, weight.zeros, weight.steps
    packing = weight.packing
    table = grids.table(packing.levels, weight.codes.device) if packing.grid else None
    return (*planes, table), kernel_packing(packing)


@jit()
def load_units(
    planes: tl.tuple,
    row: tl.tensor,
    unit: tl.tensor,
    inside: tl.tensor,
    columns: tl.tensor,
    PACKING: tl.constexpr,
) -> tl.tuple:
    """Everything about some units of 32 columns, a thread to each. Zeros, where not `inside`.

    `row` and `unit` end in an axis of one, along which the results lie: words of codes, more of
    those (no load is wider than 16 bytes), words of high bits, and what `factors` takes.
    """
    LOW: tl.constexpr = PACKING.stored_low
    index = row * (columns // 32) + unit
    codes = planes[0].to(tl.pointer_type(tl.int32))
    first = load_runs(codes, index * LOW + tl.arange(0, 4 if LOW == 8 else LOW), inside)
    second, high = first, first  # a loop cannot carry None
    if LOW == 8:
        second = load_runs(codes + 4, index * LOW + tl.arange(0, 4), inside)
    if PACKING.stored_high:
        words = index * PACKING.stored_high + tl.arange(0, PACKING.stored_high)
        high = load_runs(planes[1].to(tl.pointer_type(tl.int32)), words, inside)
    return first, second, high, load_factors(planes, row, unit, inside, columns, PACKING, 1)


@jit()
def load_factors(
    planes: tl.tuple,
    row: tl.tensor,
    unit: tl.tensor,
    inside: tl.tensor,
    columns: tl.tensor,
    PACKING: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tuple:
    """What `factors` takes, for RUN units from each `unit`, in one block or in one each."""
    if PACKING.block:
        block = row * tl.cdiv(columns, PACKING.block) + unit // (PACKING.block // 32)
    else:
        block = row + unit * 0
    if PACKING.block == 32:
        block += tl.arange(0, RUN)
    scale = load_runs(planes[2], block, inside)
    floor, zero, step = scale, scale, scale
    if planes[3] is not None:
        floor = load_runs(planes[3], block, inside)
    if planes[4] is not None:
        zero = load_runs(planes[4], block, inside)
    if PACKING.extra_bytes:
        step = _load_extra(planes[5], row * (columns // 32) + unit, inside, PACKING.extra_bytes)
    elif planes[5] is not None:
        GROUPS: tl.constexpr = 32 // PACKING.group
        group = (row * (columns // 32) + unit) * GROUPS + tl.arange(0, RUN * GROUPS)
        step = load_runs(planes[5], group, inside)
    return scale, floor, zero, step


@jit()
def _load_extra(
    plane: tl.tensor, index: tl.tensor, inside: tl.tensor, BYTES: tl.constexpr
) -> tl.tensor:
    if BYTES == 2:
        extra = load_runs(plane.to(tl.pointer_type(tl.uint16)), index, inside).to(tl.int32)
    else:
        extra = load_runs(plane, index * BYTES, inside).to(tl.int32)
        for byte in tl.static_range(1, BYTES):
            extra |= load_runs(plane + byte, index * BYTES, inside).to(tl.int32) << 8 * byte
    return extra


@jit()
def factors(planes: tl.tuple, loaded: tl.tuple, PACKING: tl.constexpr) -> tl.tuple:
    """Each group's multiplier and offset: a value is level × multiplier − offset."""
    scale, floor, zero, step = loaded
    if scale.dtype == tl.uint8:
        multiplier = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        multiplier = scale.to(tl.float32)
    offset = floor.to(tl.float32)
    if planes[5] is not None and not PACKING.keys:
        steps = step.to(tl.int32)
        if planes[3] is not None:
            HALF: tl.constexpr = step.dtype.primitive_bitwidth // 2
            offset *= (steps >> HALF).to(tl.float32)
            steps &= (1 << HALF) - 1
        if PACKING.levels == "fp4":  # e4m3's bits go where float32 has them, then the biases
            bits = (steps << 24 >> 4) & (0x07F00000 - 2**31)
            multiplier *= bits.to(tl.float32, bitcast=True) * 2.0**120
        else:
            multiplier *= steps.to(tl.float32)
    zeros = zero.to(tl.float32) if planes[4] is not None else PACKING.zero
    if planes[3] is None:
        offset = multiplier * zeros
    elif planes[4] is not None or PACKING.zero != 0:
        offset += multiplier * zeros
    return multiplier, offset


@jit()
def tiny_levels(
    words: tl.tensor, place: tl.tensor, BITS: tl.constexpr, PACKING: tl.constexpr
) -> tl.tuple:
    """Two factors, whose product is the level of the code at bit `place`, times 2⁻⁴⁹.

    Converting an integer is slow. But masked out where it lies, a code already is a subnormal
    float: itself times a power of two. The second factor undoes that power, and is a constant.
    """
    if PACKING.levels == "whole":
        lower = tl.where(place < 24, place, place - 8)  # bit n counts 2ⁿ⁻¹⁴⁹ only so far
        bits, power = (words >> (place - lower)) & (((1 << BITS) - 1) << lower), 100 - lower
    elif PACKING.levels == "fp8":
        bits, power = (words << (24 - place) >> 4) & (0x07F00000 - 2**31), place * 0 + 71
    elif PACKING.levels == "fp4":
        bits, power = (words << (28 - place) >> 6) & (0x01C00000 - 2**31), place * 0 + 77
    else:
        bits, power = _iq4_level(words >> place), place * 0 - 49
    return bits.to(tl.float32, bitcast=True), ((127 + power) << 23).to(tl.float32, bitcast=True)


@jit()
def _iq4_level(code: tl.tensor) -> tl.tensor:
    """`layout.LEVELS["iq4"]`, from words that hold four levels each, the first in the top byte."""
    is_later = (code & 4) != 0
    negative = tl.where(is_later, 0xCFDDEAF6 - 2**32, 0x8198ADBF - 2**32)
    word = tl.where((code & 8) != 0, tl.where(is_later, 0x35455971, 0x010D1926), negative)
    return ((word << ((code & 3) * 8)) >> 24).to(tl.float32)


@jit()
def low_words(loaded: tl.tuple, BITS: tl.constexpr) -> tl.tensor:
    """All of each unit's words of codes."""
    words = loaded[0]
    if BITS == 8:
        words = joined(words, loaded[1])
    return words


@jit()
def joined(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """One after the other, along the last axis."""
    both = tl.permute(tl.join(first, second), 0, 1, 3, 2)
    return tl.reshape(both, (both.shape[0], both.shape[1], 2 * first.shape[2]))


@jit()
def pick(values: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """values[:, :, INDEX], which costs nothing once compiled."""
    bits = values.to(tl.int32, bitcast=True)
    is_wanted = tl.arange(0, values.shape[2])[None, None, :] == (
        INDEX if values.shape[2] > 1 else 0
    )
    return tl.sum(tl.where(is_wanted, bits, 0), 2).to(values.dtype, bitcast=True)


@jit()
def repeated(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Each of the last axis, until it has COUNT. A new axis would be spread over the threads."""
    for _ in tl.static_range(5):
        if values.shape[2] < COUNT:
            both = tl.join(values, values)
            values = tl.reshape(both, (both.shape[0], both.shape[1], both.shape[2] * 2))
    return values
