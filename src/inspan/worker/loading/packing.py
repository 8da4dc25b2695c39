"""Filling a rank's matrix from a quantised one, a few rows at a time and without rounding."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from inspan.kernels.packed.layout import (
    LEVELS,
    UNIT,
    Matrix,
    Packed,
    pack_bits,
    unpacked,
    without_grid,
)
from inspan.model.sharding import Cut
from inspan.model.weights import bytes_of
from inspan.worker.loading.quantised import Quantised

_CPU_CHUNK_VALUES = 1 << 20  # stays in the cache
_GPU_CHUNK_VALUES = 1 << 25  # hides the launches


def fill_quantised(
    destination: Matrix,
    source: Quantised,
    rows: Cut,
    columns: Cut,
    on_bytes: Callable[[int], None],
) -> None:
    device = (destination.codes if isinstance(destination, Packed) else destination).device
    cover, head = source.cover(columns), source.interleaved_head
    values = _CPU_CHUNK_VALUES if device.type == "cpu" else _GPU_CHUNK_VALUES
    count = min(max(values // cover.size // (head or 1), 1) * (head or 1), rows.size)
    if isinstance(destination, Packed):
        packed = destination
    else:
        packed = source.form_of(columns).empty([count], columns.size, device)
    read, pick = source.reader(device), _Picker(source, packed, columns, cover)
    for start in range(0, rows.size, count):
        chunk = destination[start : start + count]
        first = rows.start + start
        stored = read(Cut(rows.whole, first, first + len(chunk)), cover)
        if head:
            stored = stored.map(lambda plane: deinterleaved(plane, head))
        own = chunk if isinstance(chunk, Packed) else packed[: len(chunk)]
        _store(own, pick(stored if _are_kin(stored, own) else _widened(without_grid(stored))))
        if isinstance(chunk, Tensor):
            chunk.copy_(_in_input_order(unpacked(own), own.order, columns.size))
        on_bytes(bytes_of(chunk))


def deinterleaved(rows: Tensor, head: int) -> Tensor:
    """Each head's even rows, then its odd ones."""
    return torch.unflatten(rows, 0, (-1, head // 2, 2)).transpose(1, 2).flatten(0, 2)


class _Picker:
    """Takes from what was read the column, block and group for each of a destination's."""

    def __init__(self, source: Quantised, destination: Packed, columns: Cut, cover: Cut) -> None:
        stored, wanted, order = source.form.packing, destination.packing, destination.order
        first, count = columns.start - cover.start, destination.shape[-1]
        device = destination.codes.device
        if order is None:
            index = torch.arange(first, first + count, device=device)
        else:
            index = order.clamp(min=0).long() + first
        self._columns = slice(first, first + count) if order is None else index

        def one_of_each(size: int) -> Tensor:
            """The largest is padding only where all are."""
            return torch.nn.functional.pad(index, (0, -count % size)).view(-1, size).amax(1)

        in_block = one_of_each(wanted.block or count)
        if source.groups is None:
            self._blocks = in_block // (stored.block or cover.size)
        else:
            self._blocks = torch.from_numpy(source.groups).to(device)[in_block]
        if wanted.grid:
            self._units = one_of_each(UNIT) // UNIT
        elif destination.steps is not None:
            self._groups = one_of_each(wanted.group) // stored.group

    def __call__(self, stored: Packed) -> Packed:
        if stored.packing.grid:  # whose units stay whole, and padding multiplies no input
            units = stored.shape[1] // UNIT
            taken: dict[str, Any] = {
                name: torch.unflatten(plane, 1, (units, -1)).index_select(1, self._units).flatten(1)
                for name, plane in stored.planes.items()
                if name != "scales"
            }
            return Packed(stored.packing, scales=_taken(stored.scales, self._blocks), **taken)
        return Packed(
            stored.packing,
            _taken(stored.codes, self._columns),
            _taken(stored.scales, self._blocks),
            floors=None if stored.floors is None else _taken(stored.floors, self._blocks),
            zeros=None if stored.zeros is None else _taken(stored.zeros, self._blocks),
            steps=None if stored.steps is None else _taken(stored.steps, self._groups),
        )


def _taken(plane: Tensor, columns: slice | Tensor) -> Tensor:
    if isinstance(columns, slice):
        return plane[:, columns]
    return plane.gather(1, columns.expand(len(plane), -1))  # faster than indexing


def _store(destination: Packed, stored: Packed) -> None:
    planes = stored.planes
    if not destination.packing.grid:
        planes |= _packed_codes(destination, stored)
    for name, plane in planes.items():
        getattr(destination, name).copy_(plane)


def _packed_codes(destination: Packed, stored: Packed) -> dict[str, Tensor]:
    packing, codes, planes = destination.packing, stored.codes, {}
    if destination.zeros is not None and stored.zeros is None:
        planes["zeros"] = codes.new_full((), stored.packing.zero)
    elif destination.zeros is None and packing.zero != stored.packing.zero:
        codes = codes + (packing.zero - stored.packing.zero)
    if destination.high is not None:
        planes["high"] = pack_bits(codes >> packing.low_bits, packing.high_bits)
        codes = codes & (1 << packing.low_bits) - 1
    return planes | {"codes": pack_bits(codes, packing.low_bits)}


def _are_kin(one: Packed, other: Packed) -> bool:
    def kind(matrix: Packed) -> tuple[object, ...]:
        steps = None if matrix.steps is None else matrix.steps.dtype
        return matrix.packing.levels, matrix.packing.group, matrix.floors is None, steps

    return kind(one) == kind(other)


def _widened(stored: Packed) -> Packed:
    """As `common_form` holds types that are not kin: 8 bits, with floors and 16-bit steps."""
    packing, scales = stored.packing, stored.scales
    levels = stored.codes.short() - packing.zero
    if packing.levels != "whole":
        doubling = 2 if packing.levels == "fp4" else 1  # which makes its halves whole
        table = torch.tensor(LEVELS[packing.levels], device=scales.device) * doubling
        levels = table.short()[levels.int()]
    if packing.levels == "fp4":
        scales = torch.exp2(scales.float() - 128)

    if stored.steps is None:
        step_and_lift = 1 << 8 | 1
        steps = levels.new_full((len(levels), levels.shape[1] // UNIT), step_and_lift)
    elif stored.floors is None:  # the step's sign moves to the codes
        steps = stored.steps.short()
        levels, steps = levels * steps.sign().repeat_interleave(packing.group, 1), steps.abs()
    else:
        steps, half = stored.steps.short(), 4 * stored.steps.element_size()
        steps = steps >> half << 8 | steps & (1 << half) - 1
    return dataclasses.replace(
        stored,
        packing=packing._replace(levels="whole", zero=128),
        codes=(levels + 128).byte(),
        scales=scales,
        floors=torch.zeros_like(scales) if stored.floors is None else stored.floors,
        steps=steps,
    )


def _in_input_order(values: Tensor, order: Tensor | None, columns: int) -> Tensor:
    return values if order is None else values[:, order.argsort()[-columns:]]
