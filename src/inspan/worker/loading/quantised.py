"""A whole quantised matrix, wherever it comes from, and the form that a rank's columns take."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from inspan.core.model.quantisation import Rule
from inspan.kernels.packed.layout import UNIT, Packed, Packing
from inspan.kernels.toolchain import ceil_div
from inspan.model.forms import Form
from inspan.model.sharding import Cut

Read = Callable[[Cut, Cut], Packed]  # some rows and columns, with a byte for each code
_BLOCK_BITS = 24  # about, for a scale and a zero


@dataclass(frozen=True)
class Quantised:
    """`form` has no order, and its block may be any multiple of UNIT."""

    form: Form
    reader: Callable[[torch.device], Read]
    in_whole_rows: bool = False  # else columns are read from and to a block's edge
    groups: NDArray[np.int64] | None = None  # each column's block, if they are not in order
    interleaved_head: int = 0

    def cover(self, columns: Cut) -> Cut:
        """The columns that are read to get these."""
        if self.in_whole_rows or self.groups is not None:
            return Cut.all_of(columns.whole)
        unit = self.form.packing.block or UNIT
        stop = min(ceil_div(columns.stop, unit) * unit, columns.whole)
        return Cut(columns.whole, columns.start // unit * unit, stop)

    def form_of(self, columns: Cut) -> Form:
        """A cut inside a block takes smaller blocks, and one inside a unit takes padding too."""
        block, order = self.form.packing.block, None
        if self.groups is not None:
            block, order = _by_group(self.groups[columns.start : columns.stop], self.form.packing)
        else:
            before = columns.start % UNIT if block or self.form.steps else 0
            after = -(before + columns.size) % UNIT
            block = block and _even_part(math.gcd(block, columns.start - before))
            if before or after:
                order = (*[-1] * before, *range(columns.size), *[-1] * after)
        return self.form._replace(packing=self.form.packing._replace(block=block), order=order)


def form_of_rule(rule: Rule, scales: torch.dtype, input_scale: float | None = None) -> Form:
    if rule.format == "fp8":
        return Form(Packing(8, rule.group, "fp8"), torch.float32, input_scale=input_scale)
    if rule.format == "mxfp4":
        return Form(Packing(4, rule.group, "fp4"), torch.uint8)
    if rule.format == "nvfp4":
        return Form(Packing(4, 0, "fp4", group=16), torch.float32, steps=torch.uint8)
    zero = 1 << rule.bits - 1 if rule.symmetric else 0
    return Form(Packing(rule.bits, rule.group, zero=zero), scales, zeros=not rule.symmetric)


def with_byte_codes(form: Form) -> Packing:
    """A grid is read as it is held."""
    return form.packing if form.packing.grid else form.packing._replace(bits=8)


def _even_part(size: int) -> int:
    """The largest power of two that divides it."""
    return size & -size


def _by_group(groups: NDArray[np.int64], packing: Packing) -> tuple[int, tuple[int, ...]]:
    """A rank holds some of each group, so each is padded, to the block that wastes least."""
    counts = np.bincount(groups)

    def padded(block: int) -> NDArray[np.int64]:
        return counts + -counts % block

    largest = _even_part(packing.block)
    blocks = (largest >> halvings for halvings in range((largest // UNIT).bit_length()))
    block = min(blocks, key=lambda size: padded(size).sum() * (packing.bits + _BLOCK_BITS / size))
    padding = padded(block) - counts
    columns = np.argsort(groups, kind="stable")
    order = np.full(len(groups) + padding.sum(), -1)
    order[np.arange(len(groups)) + (padding.cumsum() - padding)[groups[columns]]] = columns
    return block, tuple(order.tolist())
