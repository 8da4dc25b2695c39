"""GGML's blocks, taken apart. Each function gets bytes as [rows, blocks, a block's bytes]."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from inspan.kernels.packed.layout import Packing, unpack_bits
from inspan.model.forms import Form

_Planes = dict[str, Tensor]


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """A run of bytes holds that many values in its lowest bits, the next as many above, and on."""
    runs = data.unflatten(-1, (-1, run))
    fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, -2).flatten(-3)


def _half(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _q8_0(blocks: Tensor) -> _Planes:
    return {"codes": blocks[..., 2:] ^ 0x80, "scales": _half(blocks[..., :2])}


def _small_blocks(blocks: Tensor, has_least: bool = False, has_high: bool = False) -> _Planes:
    scale, least, high, low = blocks.split([2, 2 * has_least, 4 * has_high, 16], -1)
    codes = _fields(low, 4, 16)
    if has_high:
        codes |= unpack_bits(high, 1) << 4
    floors = {"floors": -_half(least)} if has_least else {}
    return {"codes": codes, "scales": _half(scale), **floors}


def _mxfp4(blocks: Tensor) -> _Planes:
    return {"codes": _fields(blocks[..., 1:], 4, 16), "scales": blocks[..., :1]}


def _q2_k(blocks: Tensor) -> _Planes:
    steps, low, scale, floor = blocks.split([16, 64, 2, 2], -1)
    codes = _fields(low, 2, 32)
    return {"codes": codes, "scales": _half(scale), "floors": _half(floor), "steps": steps}


def _q3_k(blocks: Tensor) -> _Planes:
    high, low, low_steps, high_steps, scale = blocks.split([32, 64, 8, 4, 2], -1)
    steps = _fields(low_steps, 4, 8) | _fields(high_steps, 2, 4) << 4
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    return {"codes": codes, "scales": _half(scale), "steps": steps.char() - 32}


def _q4_k(blocks: Tensor, has_high: bool = False) -> _Planes:
    """The last four steps and lifts have their two high bits on top of the first four."""
    scale, floor, first, last, high, low = blocks.split([2, 2, 8, 4, 32 * has_high, 128], -1)
    halves = first & 63, _fields(last, 4, 4) | first >> 6 << 4
    steps, lifts = torch.cat([half.unflatten(-1, (2, 4)) for half in halves], -1).short().unbind(-2)
    codes = _fields(low, 4, 32)
    if has_high:
        codes |= _fields(high, 1, 32) << 4
    steps = steps | lifts << 8
    return {"codes": codes, "scales": _half(scale), "floors": _half(floor), "steps": steps}


def _q6_k(blocks: Tensor) -> _Planes:
    low, high, steps, scale = blocks.split([128, 64, 16, 2], -1)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return {"codes": codes, "scales": _half(scale), "steps": steps.view(torch.int8)}


def _iq4_xs(blocks: Tensor) -> _Planes:
    scale, high_steps, low_steps, low = blocks.split([2, 2, 4, 128], -1)
    steps = unpack_bits(low_steps, 4) | unpack_bits(high_steps, 2) << 4
    return {"codes": _fields(low, 4, 16), "scales": _half(scale), "steps": steps.char() - 32}


def _form(packing: Packing, floors: bool = False, steps: torch.dtype | None = None) -> Form:
    return Form(packing, torch.float16, floors, steps=steps)


TYPES: dict[str, tuple[Form, Callable[[Tensor], _Planes]]] = {
    "Q8_0": (_form(Packing(8, 32, zero=128)), _q8_0),
    "Q4_0": (_form(Packing(4, 32, zero=8)), _small_blocks),
    "Q5_0": (_form(Packing(5, 32, zero=16)), partial(_small_blocks, has_high=True)),
    "Q4_1": (_form(Packing(4, 32), True), partial(_small_blocks, has_least=True)),
    "Q5_1": (_form(Packing(5, 32), True), partial(_small_blocks, has_least=True, has_high=True)),
    "Q2_K": (_form(Packing(2, 256, group=16), True, torch.uint8), _q2_k),
    "Q3_K": (_form(Packing(3, 256, zero=4, group=16), steps=torch.int8), _q3_k),
    "Q4_K": (_form(Packing(4, 256), True, torch.int16), _q4_k),
    "Q5_K": (_form(Packing(5, 256), True, torch.int16), partial(_q4_k, has_high=True)),
    "Q6_K": (_form(Packing(6, 256, zero=32, group=16), steps=torch.int8), _q6_k),
    "IQ4_NL": (_form(Packing(4, 32, "iq4")), _small_blocks),
    "IQ4_XS": (_form(Packing(4, 256, "iq4"), steps=torch.int8), _iq4_xs),
    "MXFP4": (Form(Packing(4, 32, "fp4"), torch.uint8), _mxfp4),
}
