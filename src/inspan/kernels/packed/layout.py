"""A quantised matrix in memory, whichever format it came from.

    value = scale × step × (level(code) − zero) − floor × lift

A row has a scale, a floor and a zero for each block of columns, and a step and a lift for each
group. A step or a lift that is absent is one, and a floor that is absent is zero.
Where a code is a key to several levels at once, `grids` says what the planes hold.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inspan.kernels.packed import grids

UNIT = 32  # columns; a matrix and its blocks are whole numbers of these
LEVELS = {
    "fp4": (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6),
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}
_WORDS = {4: torch.int16, 2: torch.int32, 1: torch.int64}  # with a byte for each field of a byte
_PLANES = ("codes", "high", "scales", "floors", "zeros", "steps")


class Packing(NamedTuple):
    bits: int  # 2 to 6, or 8
    block: int  # a power of two, or 0 for a whole row; a row's last block may be short
    # "whole": the code itself. "fp8": e4m3, never 0x80, which is NaN on some cards.
    # Else one of LEVELS or of GRIDS.
    levels: str = "whole"
    zero: int = 0  # of every block, unless there are `zeros`
    group: int = 32  # or 16

    @classmethod
    def of_grid(cls, name: str) -> Packing:
        grid = grids.GRIDS[name]
        return cls(grid.bits, 256, name, group=UNIT // grid.groups)

    @property
    def grid(self) -> grids.Grid | None:
        return grids.GRIDS.get(self.levels)

    @property
    def looked_up(self) -> Packing:
        """A grid's or IQ4's, once its levels are in a byte each."""
        return self._replace(bits=8, levels="whole", zero=grids.ZERO if self.grid else 128)

    @property
    def low_bits(self) -> int:
        if grid := self.grid:
            return grid.keys // 4
        return {3: 2, 5: 4, 6: 4}.get(self.bits, self.bits)

    @property
    def high_bits(self) -> int:
        return self.bits - self.low_bits

    @property
    def has_fp8_steps(self) -> bool:
        """As NVFP4 does. They are e4m3, in uint8."""
        return self.levels == "fp4" and self.group == 16


@dataclass(frozen=True, eq=False)
class Packed:
    """All tensors are contiguous. Experts' have one more dimension in front.

    A byte of `codes` or `high` has its first column in its lowest bits. With `floors`, the
    lower half of each of `steps` is the step and its upper half the lift, both without a sign.
    """

    packing: Packing
    codes: Tensor  # uint8 [rows, columns × low bits / 8]
    scales: Tensor  # [rows, blocks]: floats, or in uint8 a power of two's exponent plus 127
    high: Tensor | None = None  # uint8 [rows, columns × high bits / 8]
    floors: Tensor | None = None  # as `scales`
    zeros: Tensor | None = None  # uint8 [rows, blocks]
    steps: Tensor | None = None  # [rows, groups]: int8, e4m3, or with `floors` uint8 or int16
    # int32 [columns]: the input that each column multiplies, or -1 for none. Absent, its own.
    order: Tensor | None = None
    input_scale: float | None = None  # fp8's fixed scale for inputs; absent, each token's own

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.packing.low_bits)

    @property
    def planes(self) -> dict[str, Tensor]:
        """The tensors that have a row for each of the matrix's."""
        return {name: plane for name in _PLANES if (plane := getattr(self, name)) is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> Packed:
        changed: dict[str, Any] = {name: change(plane) for name, plane in self.planes.items()}
        return dataclasses.replace(self, **changed)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int | slice | Tensor) -> Packed:
        """Some rows, or one expert."""
        part = self.map(lambda plane: plane[index])
        if self.order is not None and self.order.ndim == 2:
            return dataclasses.replace(part, order=self.order[index])
        return part


Matrix = Tensor | Packed


def pack_bits(values: Tensor, bits: int) -> Tensor:
    """uint8 [..., n] as [..., n × bits / 8]."""
    if bits == 8:
        return values
    words = values.clone(memory_format=torch.contiguous_format).view(_WORDS[bits])
    for doubling in range(words.itemsize.bit_length() - 1):
        words |= words >> (8 - bits << doubling)
    return words.byte()


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed
    words = packed.to(_WORDS[bits], memory_format=torch.contiguous_format)
    for doubling in range(words.itemsize.bit_length() - 1):
        words |= words << (8 - bits << doubling)
    return words.view(torch.uint8).bitwise_and_((1 << bits) - 1)


def without_grid(matrix: Packed) -> Packed:
    """The same values, with a byte for each code if it had a grid."""
    packing = matrix.packing
    if not (grid := packing.grid):
        return matrix
    codes, steps = grids.codes_and_steps(packing.levels, matrix.codes, matrix.high, matrix.steps)
    scales = matrix.scales.float() * 0.5**grid.halvings
    return Packed(packing.looked_up, codes, scales, steps=steps, order=matrix.order)


def unpacked(matrix: Packed) -> Tensor:
    """Its values in float32, with the columns as they are stored."""
    matrix = without_grid(matrix)
    packing, columns = matrix.packing, matrix.shape[-1]

    def spread(plane: Tensor, size: int = packing.block or columns) -> Tensor:
        return plane.float().repeat_interleave(size, -1)[..., :columns]

    scales = matrix.scales
    scale = spread(torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales)
    floor = None if matrix.floors is None else spread(matrix.floors)
    if (steps := matrix.steps) is not None:
        if floor is not None:
            half = 4 * steps.element_size()
            floor = floor * spread(steps >> half, packing.group)
            steps = steps & (1 << half) - 1
        elif packing.has_fp8_steps:
            steps = steps.view(torch.float8_e4m3fn)
        scale = scale * spread(steps, packing.group)
    zero = packing.zero if matrix.zeros is None else spread(matrix.zeros)
    values = scale * (_levels(matrix) - zero)
    return values if floor is None else values - floor


def ordered(x: Tensor, order: Tensor | None) -> Tensor:
    """The inputs that a matrix's stored columns multiply."""
    return x if order is None else x.index_select(1, order.clamp(min=0)).masked_fill_(order < 0, 0)


def _levels(matrix: Packed) -> Tensor:
    packing = matrix.packing
    if packing.levels == "fp8":
        return matrix.codes.view(torch.float8_e4m3fn).float()
    codes = unpack_bits(matrix.codes, packing.low_bits)
    if matrix.high is not None:
        codes |= unpack_bits(matrix.high, packing.high_bits) << packing.low_bits
    if packing.levels == "whole":
        return codes.float()
    return torch.tensor(LEVELS[packing.levels], device=codes.device).float()[codes.int()]
