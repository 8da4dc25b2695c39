"""The loop of several tokens' product with a packed matrix, on the matrix units.

A thread loads whole units of 32 columns, which share their scales, and unpacks them in its own
registers. A sum may take its columns in any order. So they are then numbered as NVIDIA's matrix
units expect to find them in those registers, the inputs are numbered alike, and no weight moves.
The result is the same on a card whose units expect otherwise: Triton then moves the tile.

Until then tensors are [n, threads, a thread's own], and each 32 threads have 8 rows of 4 units.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from inspan.kernels.packed.layout import Matrix, Packed
from inspan.kernels.packed.pairs import paired_values
from inspan.kernels.packed.planes import kernel_packing, load_units
from inspan.kernels.packed.unpack import scaled_values
from inspan.kernels.toolchain import await_inputs, jit, load_runs, padded, target, tl


class PackedTile(NamedTuple):
    """Warps share out its rows. With 8 tokens they share out columns, and so need no barrier."""

    tokens: int
    rows: int
    threads: int
    crowd: int  # how many programs fit on a processor

    @property
    def columns(self) -> int:
        return 4 * self.threads if self.tokens == 8 else 128


def token_tile(tokens: int) -> int:
    return min(max(padded(tokens), 8), 64)


def candidates(tokens: int) -> list[PackedTile]:
    tiles = []
    if tokens == 8 and target().capability >= 80:
        tiles = [PackedTile(8, rows, n, 512 // n) for rows in (16, 32) for n in (64, 128, 256)]
    shapes = (64, 128, 2), (64, 128, 4), (64, 128, 8), (128, 128, 2), (128, 256, 1), (128, 256, 2)
    return tiles + [PackedTile(max(tokens, 16), *shape) for shape in shapes]


def default_tile(tokens: int, rows: int, bits: int, has_steps: bool) -> PackedTile:
    """`tokens` is a `token_tile`, and `rows` is zero for experts. Timed on Hopper alone."""
    if tokens == 8 and target().capability >= 80:
        return PackedTile(8, 32 if bits <= 4 else 16, 128, 4)
    if tokens > 16 and target().rdna:  # where each thread holds whole rows of both operands
        return PackedTile(tokens if bits <= 4 else 32, 128, 256, 2)
    if not target().hopper or (tokens == 16 and (has_steps or bits > 4 or not rows)):
        return PackedTile(max(tokens, 16), 64, 128, 4)
    if tokens < 64:
        return PackedTile(tokens, 128, 256, 2)
    if has_steps and rows >= 16384 and bits < 8:
        return PackedTile(64, 256, 256, 1)
    return PackedTile(64, 128 if bits <= 4 else 64, 128, 2)


class Plan(NamedTuple):
    warps: int  # of 32 threads
    run: int  # the neighbouring columns that a matrix unit takes from one thread
    in_pairs: bool
    is_long: bool  # whether the offsets of words pass 32 bits, which takes more registers


def launch_options(tile: PackedTile, weight: Matrix, dtype: torch.dtype) -> dict[str, Any]:
    """For a kernel that calls `tile_product`."""
    assert isinstance(weight, Packed)
    card, packing = target(), kernel_packing(weight.packing)
    is_narrow = packing.levels == "whole" and (packing.bits < 8 or packing.keys > 0)
    has_pairs = packing.levels in ("fp4", "fp8") or is_narrow
    in_pairs = has_pairs and card.capability >= 80 and dtype != torch.float32
    run = 32 if not card.capability else 2 if card.hopper and tile.tokens > 8 else 4
    is_long = weight.codes.numel() * (4 if packing.keys else 1) >= 1 << 33
    options: dict[str, Any] = {"PLAN": Plan(tile.threads // 32, run, in_pairs, is_long)}
    if card.hopper and packing.bits <= 4 and tile.threads * tile.crowd == 512:  # or fewer fit
        options["maxnreg"] = 128
    return options | {"num_warps": card.warps(tile.threads), "num_stages": 1}


@jit()
def packed_tile_sums(
    x: tl.tensor,
    token: tl.tensor,
    planes: tl.tuple,
    row: tl.tensor,
    columns: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    PACKING: tl.constexpr,
    WIDTH: tl.constexpr,
    PLAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tl.tensor:
    """[rows, tokens], over the columns from `begin` to `end`, WIDTH at a time."""
    ROWS: tl.constexpr = row.shape[0]
    TOKENS: tl.constexpr = token.shape[0]
    DTYPE: tl.constexpr = x.dtype.element_ty
    SLICES: tl.constexpr = WIDTH // 128  # one for each warp, or one in all
    thread = tl.arange(0, PLAN.warps * 32)[None, :, None]
    unit = thread // 32 % SLICES * 4 + thread % 4
    rows = _for_threads(row, PLAN.warps, SLICES)
    if SLICES > 1:
        column = unit * 32
        cells = _for_threads(token, SLICES, SLICES) * columns + column + tl.arange(0, 8)
        total = tl.zeros((SLICES, ROWS, TOKENS), tl.float32)
    else:
        column = tl.arange(0, 16)[None, :, None] * 8
        cells = token[:, None, None] * columns + column + tl.arange(0, 8)
        total = tl.zeros((ROWS, TOKENS), tl.float32)

    first, last = begin // 32, end // 32
    loaded = load_units(planes, rows, first + unit, first + unit < last, columns, PACKING)
    await_inputs(OVERLAP)
    inputs = _load_inputs(x + first * 32, cells, first + column // 32 < last, SLICES)
    for after in range(first + SLICES * 4, last + SLICES * 4, SLICES * 4):
        next_inputs = _load_inputs(x + after * 32, cells, after + column // 32 < last, SLICES)
        ahead = load_units(planes, rows, after + unit, after + unit < last, columns, PACKING)
        if PLAN.in_pairs:
            left = paired_values(planes, loaded, PACKING, DTYPE)
            APART: tl.constexpr = 2 if PACKING.bits == 8 else 4
            right = tl.permute(tl.reshape(inputs, (inputs.numel // APART // 2, 2, APART)), 0, 2, 1)
        else:
            left, right = scaled_values(planes, loaded, PACKING, DTYPE), inputs
        if SLICES > 1:
            right = tl.permute(_by_slice(right, SLICES, PLAN.run), 0, 2, 1)
            total = tl.dot(_by_slice(left, SLICES, PLAN.run), right, total)
        else:
            left = tl.reshape(left, (ROWS // PLAN.warps // 16, 2, PLAN.warps, 8 * 128))
            left = _interleaved(tl.permute(left, 0, 2, 1, 3), PLAN.run)
            right = tl.trans(_interleaved(right, PLAN.run))
            total = tl.dot(left, right, total, input_precision="ieee")
        loaded, inputs = ahead, next_inputs
    if SLICES > 1:
        total = tl.sum(total, 0)
    return total * 2.0**49 if tl.bfloat16 == DTYPE and not PLAN.in_pairs else total


@jit()
def _for_threads(index: tl.tensor, WARPS: tl.constexpr, SLICES: tl.constexpr) -> tl.tensor:
    """Each thread's rows. A warp has them all or, with one slice, 16 in turn."""
    COUNT: tl.constexpr = index.shape[0] * SLICES // WARPS // 8
    if SLICES > 1:
        index = tl.reshape(index, (COUNT, 1, 8, 1))
    else:
        index = tl.permute(tl.reshape(index, (COUNT // 2, WARPS, 2, 8)), 0, 2, 1, 3)
        index = tl.reshape(index, (COUNT, WARPS, 8, 1))
    return tl.reshape(tl.broadcast_to(index, (COUNT, WARPS, 8, 4)), (COUNT, WARPS * 32, 1))


@jit()
def _load_inputs(
    x: tl.tensor, cells: tl.tensor, inside: tl.tensor, SLICES: tl.constexpr
) -> tl.tensor:
    values = load_runs(x, cells, inside)
    if SLICES > 1:  # each thread takes the whole of its own unit
        even = tl.join(values, load_runs(x + 16, cells, inside))
        odd = tl.join(load_runs(x + 8, cells, inside), load_runs(x + 24, cells, inside))
        values = tl.permute(tl.join(even, odd), 0, 1, 3, 4, 2)
    return values


@jit()
def _interleaved(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """[n, 128], in which four units take turns to give RUN columns."""
    COUNT: tl.constexpr = values.numel // 128
    runs = tl.reshape(values, (COUNT, 4, 32 // RUN, RUN))
    return tl.reshape(tl.permute(runs, 0, 2, 1, 3), (COUNT, 128))


@jit()
def _by_slice(values: tl.tensor, SLICES: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    COUNT: tl.constexpr = values.numel // SLICES // 128
    eights = tl.reshape(_interleaved(values, RUN), (COUNT // 8, SLICES, 8, 128))
    return tl.reshape(tl.permute(eights, 1, 0, 2, 3), (SLICES, COUNT, 128))
