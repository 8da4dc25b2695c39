"""Weights for --load-format dummy. Not zeros, on which a GPU runs misleadingly fast."""

import math
import zlib
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from inspan.checkpoint.layouts import open_checkpoint
from inspan.core.model.spec import ModelSpec, NgramsSpec
from inspan.families import FAMILIES
from inspan.kernels.packed.layout import Matrix, Packed, unpacked
from inspan.kernels.toolchain import ceil_div
from inspan.model.forms import Form
from inspan.model.ngram_table import NgramTable
from inspan.model.weights import Piece, WeightSource, bytes_of, planes_of
from inspan.worker.loading import ggml
from inspan.worker.loading.ngram_tables import random_table
from inspan.worker.loading.packing import fill_quantised
from inspan.worker.loading.quantised import Quantised, Read, form_of_rule, with_byte_codes

_SPREAD = 0.02  # of the values, in any format
_LEVEL_SPREADS = {"fp8": 0.85, "fp4": 2.9, "iq4": 67.0}
_STEPS = (8, 16)  # a range that every type of step holds
_FP8_STEPS = (0x50, 0x58)  # the same, in e4m3
_INPUT_SCALE = 0.125


class RandomWeights(WeightSource):
    """Each tensor has a seed of its own, so the model is the same however it is sharded."""

    def __init__(
        self, path: Path, spec: ModelSpec, seed: int, names: Mapping[str, str] | None = None
    ) -> None:
        self.on_bytes: Callable[[int], None] = lambda _: None
        self._seed = seed
        scheme, family = spec.quantisation, FAMILIES[spec.family]
        self._quantises_head = scheme and scheme.quantises_head
        self._names = names or family.weight_names
        # A config may list hundreds of modules.
        self._rule_for = cache(scheme.rule_for) if scheme else None
        is_gguf = scheme and scheme.method == "gguf"
        self._header = family.arrange(open_checkpoint(path).tensors()) if is_gguf else {}

    def form(self, piece: Piece) -> Form | None:
        source = self._quantised(piece)
        return source.form_of(piece.cuts[1]) if source else None

    def fill(self, destination: Matrix, piece: Piece) -> None:
        size = bytes_of(destination)
        if not size or planes_of(destination)[0].is_meta:
            self.on_bytes(size)
        elif isinstance(destination, Packed):
            source = self._quantised(piece)
            assert source
            fill_quantised(destination, source, piece.cuts[0], piece.cuts[1], self.on_bytes)
        else:
            is_whole = destination.shape == piece.whole_shape
            whole = destination if is_whole else destination.new_empty(piece.whole_shape)
            generator = self._generator(piece, whole.device)
            whole.normal_(float(piece.part.endswith("norm")), _SPREAD, generator=generator)
            if not is_whole:
                destination.copy_(whole[tuple(slice(cut.start, cut.stop) for cut in piece.cuts)])
            self.on_bytes(size)

    def ngram_table(self, layer: int, spec: NgramsSpec) -> NgramTable:
        return random_table(spec, self._seed_of("ngram_table", layer), _SPREAD)

    def _generator(self, piece: Piece, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(self._seed_of(*piece[:3], piece.expert))

    def _seed_of(self, *names: object) -> int:
        return zlib.crc32(repr((self._seed, *names)).encode())

    def _quantised(self, piece: Piece) -> Quantised | None:
        if self._rule_for is None:
            return None
        stored, groups = self._header.get(f"{piece.module(self._names)}.weight"), None
        rule = self._rule_for(piece._replace(expert=0).module(self._names))
        if stored and stored.dtype in ggml.TYPES:
            form = ggml.TYPES[stored.dtype][0]
        elif rule and (not piece.is_vocabulary or (piece.part == "head" and self._quantises_head)):
            form = form_of_rule(rule, torch.float16, _INPUT_SCALE if rule.static_inputs else None)
            if rule.act_order and rule.group:  # matrices with the same inputs have the same order
                random = np.random.default_rng(self._seed_of(piece.layer, piece.expert))
                groups = random.permutation(piece.whole_shape[1]) // rule.group
        else:
            return None
        return Quantised(form, partial(self._reader, form, piece), True, groups)

    def _reader(self, form: Form, piece: Piece, device: torch.device) -> Read:
        rows, columns = piece.whole_shape
        whole = _random_matrix(form, rows, columns, self._generator(piece, device))
        return lambda rows, _: whole[rows.start : rows.stop]


def _random_matrix(form: Form, rows: int, columns: int, generator: torch.Generator) -> Packed:
    """Its values are centred on zero, or the sums of long rows would grow with their length."""
    packing, device = form.packing, generator.device
    if packing.grid:  # any bytes are keys, signs and steps
        matrix = form.empty([rows], columns, device)
        for plane in planes_of(matrix):
            plane.random_(256, generator=generator)
        matrix.scales.fill_(1)
        matrix.scales.fill_(_SPREAD / unpacked(matrix[:1]).std())
        return matrix
    blocks, levels = ceil_div(columns, packing.block or columns), 1 << packing.bits

    def between(low: int, high: int, size: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        plane = torch.empty(rows, size, dtype=dtype, device=device)
        return plane.random_(low, high, generator=generator)

    codes = between(1 if packing.zero else 0, levels, columns)
    if packing.levels == "fp8":
        codes.bitwise_and_(0x9F).bitwise_or_(0x20)  # from an eighth to two, with either sign
    scale = _SPREAD / _LEVEL_SPREADS.get(packing.levels, levels / math.sqrt(12))
    steps = None
    if packing.has_fp8_steps:
        scale /= sum(_STEPS) / 2
        steps = between(*_FP8_STEPS, columns // packing.group)
    elif form.steps:
        scale /= sum(_STEPS) / 2
        steps = between(*_STEPS, columns // packing.group, form.steps)
        if form.floors:
            steps |= steps << 4 * steps.element_size()
    scales = between(96, 160, blocks, torch.float32) * (scale / 128)
    if form.scales == torch.uint8:
        scales = scales.log2().round() + 127
    scales = scales.to(form.scales)
    return Packed(
        with_byte_codes(form),
        codes,
        scales,
        floors=scales * ((levels - 1) / 2) if form.floors else None,
        zeros=between(levels // 2 - 1, levels // 2 + 1, blocks) if form.zeros else None,
        steps=steps,
    )
