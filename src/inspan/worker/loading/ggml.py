"""GGML's blocks, taken apart. Each function gets bytes as [rows, blocks, a block's bytes]."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from inspan.kernels.packed.grids import GRIDS, planes_of
from inspan.kernels.packed.layout import Packed, Packing, pack_bits, unpack_bits
from inspan.model.forms import Form
from inspan.worker.loading.quantised import with_byte_codes

_Planes = dict[str, Tensor]
_Parts = tuple[Tensor, Tensor, Tensor | None, Tensor]  # a scale's bytes, and what `planes_of` takes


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


def _by_unit(data: Tensor) -> Tensor:
    return torch.unflatten(data, -1, (8, -1))


def _joined(fields: Tensor, bits: int) -> Tensor:
    """The last axis as one int32, with its first field lowest."""
    places = torch.arange(fields.shape[-1], dtype=torch.int32, device=fields.device) * bits
    return (fields.int() << places).sum(-1, dtype=torch.int32)


def _iq1_s(blocks: Tensor) -> _Parts:
    scale, keys, rest = blocks.split([2, 32, 16], -1)
    word = _joined(_by_unit(rest), 8)
    return scale, keys, None, word & 0xFFF | word >> 15 << 12 | (word >> 12 & 7) << 13


def _iq1_m(blocks: Tensor) -> _Parts:
    """Its scale lies in the top four bits of each word of steps."""
    keys, rest, steps = blocks.split([32, 16, 8], -1)
    scale = pack_bits(steps[..., 1::2] >> 4, 4)
    words = _joined(steps.unflatten(-1, (4, 2)), 8)
    steps = torch.stack([words & 63, words >> 6 & 63], -1).flatten(-2)
    rest = _by_unit(unpack_bits(rest, 4))
    return scale, keys, None, _joined(rest & 7, 3) | _joined(rest >> 3, 1) << 12 | steps << 16


def _signs_and_step(data: Tensor) -> tuple[Tensor, Tensor]:
    word = _joined(data, 8)
    return torch.stack([word >> place & 127 for place in range(0, 28, 7)], -1), word >> 28 & 15


def _iq2_xxs(blocks: Tensor) -> _Parts:
    keys, rest = _by_unit(blocks[..., 2:]).chunk(2, -1)
    return blocks[..., :2], keys.flatten(-2), *_signs_and_step(rest)


def _iq2_xs(blocks: Tensor) -> _Parts:
    scale, words, steps = blocks.split([2, 64, 8], -1)
    rest = _by_unit(words[..., 1::2])
    return scale, words[..., ::2], rest >> 1, _joined(rest & 1, 1) | steps.int() << 4


def _iq2_s(blocks: Tensor) -> _Parts:
    scale, keys, signs, high, steps = blocks.split([2, 32, 32, 8, 8], -1)
    return scale, keys, _by_unit(signs), high | steps.int() << 8


def _iq3_xxs(blocks: Tensor) -> _Parts:
    scale, keys, rest = blocks.split([2, 64, 32], -1)
    return scale, keys, *_signs_and_step(_by_unit(rest))


def _iq3_s(blocks: Tensor) -> _Parts:
    scale, keys, high, signs, steps = blocks.split([2, 64, 8, 32, 4], -1)
    return scale, keys, _by_unit(signs), high | unpack_bits(steps, 4).int() << 8


def _grid(name: str, parts: Callable[[Tensor], _Parts]) -> tuple[Form, Callable[[Tensor], _Planes]]:
    def take_apart(blocks: Tensor) -> _Planes:
        scale, keys, signs, extra = parts(blocks)
        return {"scales": _half(scale), **planes_of(GRIDS[name], keys, signs, extra)}

    return _form(Packing.of_grid(name)), take_apart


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
    "IQ1_S": _grid("IQ1_S", _iq1_s),
    "IQ1_M": _grid("IQ1_M", _iq1_m),
    "IQ2_XXS": _grid("IQ2_XXS", _iq2_xxs),
    "IQ2_XS": _grid("IQ2_XS", _iq2_xs),
    "IQ2_S": _grid("IQ2_S", _iq2_s),
    "IQ3_XXS": _grid("IQ3_XXS", _iq3_xxs),
    "IQ3_S": _grid("IQ3_S", _iq3_s),
    "IQ4_NL": (_form(Packing(4, 32, "iq4")), _small_blocks),
    "IQ4_XS": (_form(Packing(4, 256, "iq4"), steps=torch.int8), _iq4_xs),
    "MXFP4": (Form(Packing(4, 32, "fp4"), torch.uint8), _mxfp4),
}


def as_matrix(dtype: str, blocks: Tensor) -> Packed:
    """With a byte for each code."""
    form, take_apart = TYPES[dtype]
    planes: dict[str, Any] = {name: one.flatten(1) for name, one in take_apart(blocks).items()}
    return Packed(with_byte_codes(form), **planes)
