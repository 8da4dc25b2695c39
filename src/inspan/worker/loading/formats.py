"""Each stored format as a `Quantised`."""

import dataclasses
import math
from functools import partial

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inspan.checkpoint.files import damaged, unsupported_in
from inspan.checkpoint.quantisation import StoredMatrix
from inspan.checkpoint.tensors import StoredTensor, TiledHeads
from inspan.core.model.quantisation import Rule
from inspan.kernels.packed.layout import UNIT, Packed, Packing, unpack_bits
from inspan.kernels.toolchain import ceil_div
from inspan.model.forms import Form
from inspan.model.sharding import Cut
from inspan.worker.loading import ggml
from inspan.worker.loading.files import CPU, TYPES, Files, untiled
from inspan.worker.loading.quantised import Quantised, Read, form_of_rule, with_byte_codes

_FP8_LARGEST = 448.0
_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of its outputs lies
_ONES = {4: 0x11111111, 8: 0x01010101}  # a word with 1 in each field


def stored_quantised(files: Files, matrix: StoredMatrix, module: str) -> Quantised:
    rule, head = matrix.rule, matrix.codes.interleaved_head
    if rule is None and matrix.codes.tiled and matrix.codes.tiled.dimension:
        return _with_tiled_columns(files, matrix.codes, matrix.codes.tiled)
    if rule is None:
        form, reader = ggml.TYPES[matrix.codes.dtype][0], partial(_ggml, files, matrix.codes)
        return Quantised(form, reader, interleaved_head=head)
    if rule.symmetric and matrix.zeros:  # GPTQ stores them anyway, and its `sym` can be wrong
        first = _zeros(files.read(matrix.zeros.rows(0, 1), CPU), rule)
        if (first == 1 << rule.bits - 1).all():
            matrix = dataclasses.replace(matrix, zeros=None)
        else:
            rule = msgspec.structs.replace(rule, symmetric=False)
    inputs = None
    if matrix.input_scale:
        inputs = read_scale(files, matrix.input_scale, f"{module}'s input scale")
    assert matrix.scales
    form = form_of_rule(rule, TYPES[matrix.scales.dtype], inputs)
    if matrix.global_scale:
        scale = read_scale(files, matrix.global_scale, f"{module}'s global scale")
        scale = 1 / scale if matrix.divides else scale
        reader = partial(_nvfp4, files, matrix, scale, with_byte_codes(form))
        return Quantised(form, reader, interleaved_head=head)
    layout = _by_input if rule.format in ("awq", "gptq", "gptq_v2") else _by_output
    reader = partial(layout, files, matrix, rule, with_byte_codes(form))
    groups = _groups(files, matrix.groups, rule.group, module) if matrix.groups else None
    return Quantised(form, reader, groups=groups, interleaved_head=head)


def rounded_to_fp8(files: Files, stored: StoredTensor) -> Quantised:
    """With a scale for each whole row, so that the model is the same however it is sharded."""
    form = Form(Packing(8, 0, "fp8"), torch.float32)

    def read(device: torch.device, rows: Cut, columns: Cut) -> Packed:
        values = files.read(stored, device, rows).float()
        largest = torch.maximum(values.amax(1, keepdim=True), -values.amin(1, keepdim=True))
        scales = largest.clamp_(min=1e-20) / _FP8_LARGEST
        codes = values.div_(scales).to(torch.float8_e4m3fn).view(torch.uint8)
        return Packed(form.packing, _without_minus_zero(codes), scales)

    return Quantised(
        form, lambda device: partial(read, device), True, interleaved_head=stored.interleaved_head
    )


def read_scale(files: Files, stored: StoredTensor, name: str) -> float:
    """Of several, such as one for each head, the largest: nothing overflows under that."""
    scale = float(files.read(stored, CPU).max()) if stored.size else math.nan
    if not 0 < scale < math.inf:
        raise damaged(stored.path, f"gives {name} the value {scale}")
    return scale


def _ggml(files: Files, stored: StoredTensor, device: torch.device) -> Read:
    values, size = stored.block
    shape = (stored.shape[0], stored.shape[1] // values, size)
    blocks = dataclasses.replace(stored, dtype="U8", shape=shape, strides=(*stored.steps, 1))

    def read(rows: Cut, columns: Cut) -> Packed:
        return ggml.as_matrix(
            stored.dtype, files.read(blocks, device, rows, _runs(columns, values))
        )

    return read


def _with_tiled_columns(files: Files, stored: StoredTensor, tiled: TiledHeads) -> Quantised:
    """A block may span two heads, which part here, so each takes a copy of its scale."""
    form = ggml.TYPES[stored.dtype][0]
    block = math.gcd(form.packing.block, tiled.size)
    if block % UNIT:
        raise unsupported_in(stored.path, f"{stored.dtype} over heads of size {tiled.size}")
    as_stored = dataclasses.replace(stored, tiled=None)
    read_stored = partial(_ggml, files, as_stored)
    form = form._replace(packing=form.packing._replace(block=block))
    blocks = stored.shape[1] // block

    def in_order(plane: Tensor) -> Tensor:
        return untiled(plane.repeat_interleave(ceil_div(blocks, plane.shape[1]), 1), tiled)

    def read(device: torch.device, rows: Cut, columns: Cut) -> Packed:
        planes = read_stored(device)(rows, columns).map(in_order)
        return dataclasses.replace(planes, packing=with_byte_codes(form))

    return Quantised(form, lambda device: partial(read, device), in_whole_rows=True)


def _by_output(
    files: Files, matrix: StoredMatrix, rule: Rule, packing: Packing, device: torch.device
) -> Read:
    """fp8, int8, MXFP4 and compressed-tensors, which store a row for each output."""
    assert matrix.scales
    scales = files.read(matrix.scales, device)
    zeros = _fields(files.read(matrix.zeros, device), rule) if matrix.zeros else None
    each = matrix.shape[1] // matrix.codes.shape[1]

    def read(rows: Cut, columns: Cut) -> Packed:
        data = files.read(matrix.codes, device, rows, _runs(columns, each)).flatten(1)
        if rule.format == "int8":
            data ^= 0x80  # which adds its zero of 128
        is_fp8, blocks = rule.format == "fp8", _blocks(columns, rule)
        own = torch.arange(rows.start, rows.stop, device=device) // rule.group_rows
        return Packed(
            packing,
            _without_minus_zero(data) if is_fp8 else _codes(data, rule.bits),
            scales[own, blocks],
            zeros=None if zeros is None else zeros[own, blocks],
        )

    return read


def _nvfp4(
    files: Files, matrix: StoredMatrix, scale: float, packing: Packing, device: torch.device
) -> Read:
    """Each row takes a copy of the global scale, so that matrices with different ones can join."""

    def read(rows: Cut, columns: Cut) -> Packed:
        assert matrix.scales
        codes = files.read(matrix.codes, device, rows, _runs(columns, 2))
        steps = files.read(matrix.scales, device, rows, _runs(columns, packing.group))
        scales = torch.full((rows.size, 1), scale, dtype=torch.float32, device=device)
        return Packed(packing, unpack_bits(codes, 4), scales, steps=steps)

    return read


def _by_input(
    files: Files, matrix: StoredMatrix, rule: Rule, packing: Packing, device: torch.device
) -> Read:
    """AWQ and GPTQ. A few outputs lie all over the tensor, so it is read once, and whole."""
    assert matrix.scales
    words, scales = (files.read(tensor, device).T for tensor in (matrix.codes, matrix.scales))
    zeros = _zeros(files.read(matrix.zeros, device), rule) if matrix.zeros else None
    each = 32 // rule.bits

    def read(rows: Cut, columns: Cut) -> Packed:
        own, blocks = _span(rows), _blocks(columns, rule)
        if rule.format == "awq":
            codes = _fields(words[_span(_runs(rows, each)), _span(columns)], rule)
            codes = codes[rows.start % each :][: rows.size]
        else:
            codes = _codes(words[own, _span(_runs(columns, each))], rule.bits)
        own_zeros = None if zeros is None else zeros[own, blocks]
        return Packed(packing, codes, scales[own, blocks], zeros=own_zeros)

    return read


def _groups(files: Files, stored: StoredTensor, size: int, module: str) -> NDArray[np.int64] | None:
    groups = files.read(stored, CPU).numpy().astype(np.int64)
    in_order = np.arange(len(groups)) // size
    if groups.min() < 0 or groups.max() > in_order[-1]:
        raise damaged(stored.path, f"gives {module} a g_idx that names a group without a scale")
    return None if np.array_equal(groups, in_order) else groups


def _codes(words: Tensor, bits: int) -> Tensor:
    """The fields of each row's words, one after the other."""
    data = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return data if bits == 8 else unpack_bits(data, bits)


def _zeros(words: Tensor, rule: Rule) -> Tensor:
    """GPTQ's first version took one off each, borrowing across the word."""
    return _fields(words.T + _ONES[rule.bits] if rule.format == "gptq" else words.T, rule)


def _fields(words: Tensor, rule: Rule) -> Tensor:
    """A row for each field of each row of words."""
    words, bits = words.contiguous(), rule.bits
    places = _AWQ_FIELDS if rule.format == "awq" else range(32 // bits)
    fields = [(words >> torch_device * bits).byte() for torch_device in places]
    return torch.stack(fields, 1).flatten(0, 1) & (1 << bits) - 1


def _without_minus_zero(codes: Tensor) -> Tensor:
    return codes * (codes != 0x80)


def _runs(cut: Cut, size: int) -> Cut:
    return Cut(ceil_div(cut.whole, size), cut.start // size, ceil_div(cut.stop, size))


def _blocks(columns: Cut, rule: Rule) -> slice:
    return _span(_runs(columns, rule.group or columns.whole))


def _span(cut: Cut) -> slice:
    return slice(cut.start, cut.stop)
