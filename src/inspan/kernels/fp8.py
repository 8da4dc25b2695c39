"""Eight-bit floats on any card, as bytes that are converted by bit arithmetic.

The formats are always e4m3fn and e5m2, never a vendor's variant. A kernel tells them apart by the
type that it is given: int8 holds e4m3, and uint8 holds e5m2.
"""

from __future__ import annotations

import torch
from torch import Tensor

from inspan.kernels.toolchain import jit, target, tl

_BYTE_TYPES = {torch.float8_e4m3fn: torch.int8, torch.float8_e5m2: torch.uint8}


def reference(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest value, a tie going to the even one. What is too large becomes the largest."""
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype)


def as_bytes(stored: Tensor) -> Tensor:
    return stored.view(_BYTE_TYPES[stored.dtype])


def for_reading(stored: Tensor) -> Tensor:
    """What `widen` is fastest on. For e5m2, nothing beats a shift."""
    is_native = stored.dtype is target().fp8 and not target().rdna
    return stored if is_native else as_bytes(stored)


@jit()
def widen(codes: tl.tensor) -> tl.tensor:
    """Exactly, to float16. But without the card's help, e4m3's NaN is read as 480."""
    if codes.dtype == tl.int8:
        bits = (codes.to(tl.int16) << 7) & ~0x4000  # the sign was extended into the exponent
        values = bits.to(tl.float16, bitcast=True) * 256.0  # the difference between the biases
    elif codes.dtype == tl.uint8:
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    else:
        values = codes.to(tl.float16)
    return values


@jit()
def narrow(values: tl.tensor, BYTE_TYPE: tl.constexpr) -> tl.tensor:
    """From float32, as `reference` does."""
    IS_E4M3: tl.constexpr = tl.int8 == BYTE_TYPE
    DROPPED: tl.constexpr = 20 if IS_E4M3 else 21  # bits of float32's mantissa
    BIAS: tl.constexpr = 7 if IS_E4M3 else 15
    size = tl.minimum(tl.abs(values), 448.0 if IS_E4M3 else 57344.0)
    bits = size.to(tl.int32, bitcast=True)
    rounding = (1 << (DROPPED - 1)) - 1 + ((bits >> DROPPED) & 1)
    normal = (bits - ((127 - BIAS) << 23) + rounding) >> DROPPED
    # Adding a number whose last place is that of the subnormals leaves their code in the low bits.
    subnormal = (size + 2.0 ** (DROPPED + 1 - BIAS)).to(tl.int32, bitcast=True) & 0x7F
    codes = tl.where(size < 2.0 ** (1 - BIAS), subnormal, normal)
    codes = tl.where(values == values, codes, 0x7F)
    return (codes | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(BYTE_TYPE)
