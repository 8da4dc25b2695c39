"""Unpacking two 16-bit values an instruction, on NVIDIA's cards from Ampere on."""

from __future__ import annotations

from inspan.kernels.packed.look_up import looked_up
from inspan.kernels.packed.planes import factors, low_words, repeated
from inspan.kernels.toolchain import jit, tl


@jit()
def paired_values(
    planes: tl.tuple, loaded: tl.tuple, PACKING: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The 32 values of each of `load_units`' units, but for IQ4 and stored whole codes of 8 bits.

    Pairs share a word's halves, so its columns come out as 0 4 1 5 2 6 3 7, or bytes as 0 2 1 3.
    """
    IS_BRAIN: tl.constexpr = tl.bfloat16 == DTYPE
    BITS: tl.constexpr = PACKING.low_bits
    SIGNS: tl.constexpr = 0x80008000 - 2**32
    loaded = looked_up(planes, loaded, PACKING)
    multiplier, offset = factors(planes, loaded[3], PACKING)
    rest = 0
    if PACKING.levels == "whole":  # a code is added to a float whose last place is one
        BASE: tl.constexpr = 0x43004300 if IS_BRAIN else 0x64006400
        pairs = _merged(_in_halves(low_words(loaded, BITS), BITS), 2**BITS - 1, BASE)
        if PACKING.high_bits:
            high = _in_halves(loaded[2], PACKING.high_bits) << BITS
            pairs = _merged(high, 2**PACKING.bits - 2**BITS, pairs)
        zero = loaded[3][2].to(tl.int32) if planes[4] is not None else PACKING.zero
        if planes[3] is not None:  # from the middle code, the two terms cancel least
            zero = 2 ** (PACKING.bits - 1)
            rest = _twice(multiplier * zero - offset, DTYPE)
        ONE: tl.constexpr = 0x3F803F80 if IS_BRAIN else 0x3C003C00
        pairs = _multiply_add(pairs, ONE, (zero * 0x10001 + BASE) | SIGNS, DTYPE)
    else:  # a small float's bits go where the large one has them, which leaves the biases
        EXPONENT: tl.constexpr = BITS // 2
        GAP: tl.constexpr = (8 if IS_BRAIN else 5) - EXPONENT
        place = tl.arange(0, 16)[None, None, :] % (16 // BITS) * BITS
        tops = repeated(low_words(loaded, BITS), 16) << (16 - BITS - place)
        pairs = _merged(tops >> GAP, (0x8000 - 2 ** (16 - BITS)) >> GAP, tops & SIGNS)
        if IS_BRAIN:
            pairs = _multiply_add(pairs, (255 - 2 ** (EXPONENT - 1) << 7) * 0x10001, 0, DTYPE)
        else:
            multiplier *= 2.0 ** (16 - 2 ** (EXPONENT - 1))
    pairs = _multiply_add(pairs, _twice(multiplier, DTYPE), rest, DTYPE)
    low, high = tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), True, 1
    )
    values = tl.join(low, high).to(DTYPE, bitcast=True)
    return tl.reshape(values, (pairs.shape[0], pairs.shape[1], 32))


@jit()
def _multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """On both halves of the words. Left to itself, the compiler shuffles them needlessly."""
    KIND: tl.constexpr = "bf16x2" if tl.bfloat16 == DTYPE else "f16x2"
    TEXT: tl.constexpr = "fma.rn." + KIND + " $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(TEXT, "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@jit()
def _merged(words: tl.tensor, MASK: tl.constexpr, others: tl.tensor) -> tl.tensor:
    """(words & MASK in either half) | others, of which the compiler would make two instructions."""
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xea;",
        "=r,r,r,r",
        [words, MASK * 0x10001, others],
        tl.int32,
        True,
        1,
    )


@jit()
def _twice(factor: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return repeated(factor.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001, 16)


@jit()
def _in_halves(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """16 words a unit, each with a code in the last bits of either half, and garbage above it."""
    if BITS < 4:  # a word for each eight codes, with four in either half
        place = tl.arange(0, 4)[None, None, :] * (8 * BITS) % 32
        words = (repeated(words, 4) >> place) & (2 ** (8 * BITS) - 1)
        words |= words << (16 - 4 * BITS)
    return repeated(words, 16) >> tl.arange(0, 16)[None, None, :] % (2 if BITS == 8 else 4) * BITS
