"""Levels that come from a table, turned into whole codes of a byte each for the other loops."""

from __future__ import annotations

from inspan.kernels.packed.planes import joined, pick, repeated
from inspan.kernels.toolchain import jit, load_runs, tl


@jit()
def looked_up(planes: tl.tuple, loaded: tl.tuple, PACKING: tl.constexpr) -> tl.tuple:
    """What `load_units` gave, as it would be for the matrix that PACKING describes."""
    if PACKING.keys:
        loaded = _from_grid(planes, loaded, PACKING)
    elif PACKING.stored_low != PACKING.low_bits:
        first, second = _from_iq4(loaded[0])
        loaded = first, second, loaded[2], loaded[3]
    return loaded


@jit()
def _from_grid(planes: tl.tuple, loaded: tl.tuple, PACKING: tl.constexpr) -> tl.tuple:
    """`grids.codes_and_steps` is the reference. The steps go into the scales."""
    keys, signs, scale = loaded[0], loaded[2], loaded[3][0]
    extra = loaded[3][3] if planes[5] is not None else 0
    if PACKING.has_parity:
        parity = signs ^ signs >> 16
        parity ^= parity >> 8
        parity = (parity ^ parity >> 4) & 15
        signs ^= parity
        extra = parity | extra << 4
    table = planes[6].to(tl.pointer_type(tl.int32))
    first = joined(
        _eight(table, keys, signs, extra, 0, PACKING), _eight(table, keys, signs, extra, 1, PACKING)
    )
    second = joined(
        _eight(table, keys, signs, extra, 2, PACKING), _eight(table, keys, signs, extra, 3, PACKING)
    )
    place = tl.arange(0, 32 // PACKING.group)[None, None, :] * PACKING.step_bits
    place += PACKING.keys * (PACKING.key_bits - 8) + PACKING.nudges
    steps = (extra >> place & 2**PACKING.step_bits - 1) * 2 + 1
    scale = scale.to(tl.float32) * 0.5**PACKING.halvings * steps.to(tl.float32)
    return first, second, signs, (scale, scale, scale, scale)


@jit()
def _eight(
    table: tl.tensor,
    keys: tl.tensor,
    signs: tl.tensor,
    extra: tl.tensor,
    INDEX: tl.constexpr,
    PACKING: tl.constexpr,
) -> tl.tensor:
    """Two words, with the codes of a unit's eight columns from 8 × INDEX."""
    two = tl.arange(0, 2)[None, None, :]
    if PACKING.keys == 4:
        key = _key(keys, extra, INDEX, PACKING)
        words = load_runs(table, key * 2 + two, key >= 0)
    else:
        key, other = (
            _key(keys, extra, 2 * INDEX, PACKING),
            _key(keys, extra, 2 * INDEX + 1, PACKING),
        )
        words = joined(load_runs(table, key, key >= 0), load_runs(table, other, other >= 0))
    if PACKING.nudges:
        PLACE: tl.constexpr = 4 * (PACKING.key_bits - 8) + INDEX * PACKING.nudges // 4
        words -= (extra >> PLACE & 1) * 0x02020202
    else:  # 64 + n becomes 64 − n, and no byte carries into the next
        ones = signs >> (INDEX + 4 * two) & 0x01010101
        words = (words ^ ones * 127) + ones
    return words


@jit()
def _key(
    keys: tl.tensor, extra: tl.tensor, INDEX: tl.constexpr, PACKING: tl.constexpr
) -> tl.tensor:
    HIGH: tl.constexpr = PACKING.key_bits - 8
    key = pick(keys, INDEX // 4)[:, :, None] >> INDEX % 4 * 8 & 255
    if HIGH:
        key |= (extra >> INDEX * HIGH & 2**HIGH - 1) << 8
    return key


@jit()
def _from_iq4(words: tl.tensor) -> tl.tuple:
    """On NVIDIA's cards, where one instruction picks four bytes out of eight."""
    half = tl.arange(0, 8)[None, None, :] % 2 * 16
    within = repeated(words & 0x77777777, 8) >> half
    which = repeated(words >> 1 & 0x44444444 | 0x32103210, 8) >> half
    codes = tl.inline_asm_elementwise(  # the constants are `layout.LEVELS["iq4"]`, plus 128
        """{ .reg .b32 below, above;
        prmt.b32 below, 0x3F2D1801, 0x766A5D4F, $1;
        prmt.b32 above, 0xA6998D81, 0xF1D9C5B5, $1;
        prmt.b32 $0, below, above, $2; }""",
        "=r,r,r",
        [within, which],
        tl.int32,
        True,
        1,
    )
    halves = tl.reshape(codes, (codes.shape[0], codes.shape[1], 2, 4))
    return tl.split(tl.permute(halves, 0, 1, 3, 2))
