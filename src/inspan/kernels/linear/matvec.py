"""One token's matrix product, with the norm before it and the activation or residual after it.

Decoding one stream is bound by reading the weights, so all else is folded into that read.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from inspan.core.model.spec import Activation
from inspan.kernels import norm as rms
from inspan.kernels.linear import activation as activations
from inspan.kernels.linear.activation import activate, gate_with
from inspan.kernels.linear.blas import matmul
from inspan.kernels.norm import Norm, gain_of
from inspan.kernels.packed.layout import UNIT, Matrix
from inspan.kernels.packed.planes import operand
from inspan.kernels.packed.reorder import has_order, reorder
from inspan.kernels.packed.row_sums import packed_row_sums
from inspan.kernels.tiles import tunable
from inspan.kernels.toolchain import (
    await_inputs,
    ceil_div,
    jit,
    launch,
    load_runs,
    padded,
    target,
    tl,
)


class Tile(NamedTuple):
    rows: int
    columns: int
    threads: int


# Timed in whole steps, where smaller programs let the next kernel start sooner.
_ON_HOPPER = {
    (4096, 1024, 0): Tile(4, 1024, 32),
    (5120, 2048, 0): Tile(4, 1024, 64),
    (2048, 4096, 0): Tile(2, 2048, 128),
    (12288, 2048, 0): Tile(2, 2048, 128),
    (16384, 768, 0): Tile(4, 1024, 32),
    (28672, 4096, 4): Tile(8, 1024, 32),
    **{(rows, 4096, 4): Tile(8, 4096, 128) for rows in (4096, 5120, 6144)},
}


def _candidates(rows: int, columns: int, bits: int) -> list[Tile]:
    """A thread takes one or two 16-byte loads from each row, or one unit of a packed one."""
    if bits:
        return [Tile(height, UNIT * n, n) for height in (2, 4, 8) for n in (32, 64, 128)]
    widths = {min(padded(columns), width) for width in (512, 1024, 2048, 4096)}
    return [
        Tile(height, width, max(width // values, 64))
        for height in (2, 4, 8)
        for width in sorted(widths)
        for values in (8, 16)
    ]


@tunable("matvec", _candidates)
def tile_for(rows: int, columns: int, bits: int) -> Tile:
    """`bits` is a packed matrix's, and else zero."""
    if target().hopper and (tile := _ON_HOPPER.get((rows, columns, bits))):
        return tile
    if bits:
        units = columns // UNIT
        fitting = (n for n in (128, 64) if ceil_div(units, n) * n <= 1.2 * units)
        threads = next(fitting, target().lanes)
        if bits >= 8 or target().rdna:
            return Tile(4, UNIT * threads, threads)
        if bits == 4 and columns > 8192:
            return Tile(8, UNIT * 128, 128)
        is_tall = columns <= 4096 and (rows >= 8192 or columns < 4096)
        return Tile(8 if is_tall else 4, UNIT * threads, threads)
    if columns <= 1024:
        return Tile(8, padded(columns), 64 if rows <= 4096 else 128)
    if rows <= 1024:
        return Tile(4, 2048, 256)
    if rows >= 16384 and columns % 4096 == 0:
        return Tile(2, 4096, 256)
    if columns > 2048 and columns % 2048:
        return Tile(4, 4096, 256) if columns < 4096 else Tile(4, 1024, 128)
    return Tile(8, 2048, 128 if columns <= 2048 else 256)


def reference(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    norm: Norm | None = None,
    gated: bool = False,
    add_to: Tensor | None = None,
    activation: Activation | None = None,
    out: Tensor | None = None,
) -> Tensor:
    result = matmul(rms.reference(x, None, norm) if norm else x, weight, bias)
    if function := activations.chosen(activation, gated):
        result = activations.reference(result, function, gated)
    if add_to is not None:
        return add_to.add_(result)
    return result if out is None else out.copy_(result)


def matvec(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    norm: Norm | None = None,
    gated: bool = False,
    add_to: Tensor | None = None,
    activation: Activation | None = None,
    out: Tensor | None = None,
    experts: Tensor | None = None,
    places: Tensor | None = None,
    is_second: bool = False,
) -> Tensor:
    """With `experts`, each pair's product with its own expert's matrix: see `expert_routing`.

    `places` and `out` are as in `grouped_product`. It `is_second` if it follows another with
    the same `experts`, has no `places`, and can then read its weights while that one runs.
    """
    if norm and (norm.bias is not None or has_order(weight)):  # these cannot wait for the sums
        x, norm = rms.add_norm(x, None, norm), None
    x = reorder(x, weight, experts)
    rows, columns = weight.shape[-2:]
    pairs, outputs = 1 if experts is None else experts.numel(), rows // 2 if gated else rows
    if out is None:
        out = x.new_empty(pairs, outputs) if add_to is None else add_to
    values, packing = operand(weight)
    tile = tile_for(rows * pairs, columns, packing.bits if packing else 0)
    launch(
        _matvec,
        (ceil_div(rows, tile.rows), pairs),
        *(x, values, bias, out, experts, places),
        *(norm[:3] if norm else (None, 0.0, False)),
        FUNCTION=activations.chosen(activation, gated),
        PACKING=packing,
        OUTPUTS=outputs,
        COLUMNS=columns,
        GATED=gated,
        ADD=add_to is not None,
        PAIRS_A_ROW=pairs // len(x),
        IS_SECOND=is_second,
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=max(tile.columns, 8),
        num_warps=target().warps(tile.threads),
        num_stages=1,
    )
    return out


@jit()
def _matvec(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    places: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    PLUS_ONE: tl.constexpr,
    FUNCTION: tl.constexpr,
    PACKING: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    IS_SECOND: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # A gated output takes two rows, one from each half of the weight.
    PARTS: tl.constexpr = 2 if GATED else 1
    EACH: tl.constexpr = TILE_ROWS // PARTS
    first = tl.program_id(0).to(tl.int64) * EACH
    lanes = tl.arange(0, TILE_ROWS)
    rows = first + lanes // PARTS
    if OUTPUTS % EACH:
        rows = tl.minimum(rows, OUTPUTS - 1)
    rows += lanes % PARTS * OUTPUTS
    if experts is not None:
        if not IS_SECOND:
            await_inputs(OVERLAP, FOR_NEXT=True)
        pair = tl.program_id(1)
        expert = tl.load(experts + pair, volatile=IS_SECOND and OVERLAP)
        place = expert
        if places is not None:
            place = tl.load(places + expert, expert >= 0, other=-1)
            if bias is not None:
                bias += (expert - place) * PARTS * OUTPUTS
        if place < 0:
            return
        rows += place * PARTS * OUTPUTS
        x += pair // PAIRS_A_ROW * COLUMNS
        out += pair * OUTPUTS

    if PACKING is None:
        sums = _row_sums(x, weight, rows, gain, PLUS_ONE, COLUMNS, TILE_COLUMNS, OVERLAP)
    else:
        sums = packed_row_sums(
            x, weight, rows, gain, PLUS_ONE, PACKING, COLUMNS, TILE_COLUMNS, OVERLAP
        )
    products, squares = sums
    outputs = first + tl.arange(0, EACH)
    if ADD:  # so that it arrives while the threads add up
        old = tl.load(out + outputs, outputs < OUTPUTS, other=0.0)
    result = tl.sum(products, 1)
    if gain is not None:
        result *= tl.rsqrt(tl.sum(squares, 1) / COLUMNS + eps)
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (EACH, 2)))
        result = gate_with(gate, up, FUNCTION)
    elif FUNCTION is not None:
        result = activate(result, FUNCTION)
    if ADD:
        result += old.to(tl.float32)
        tl.debug_barrier()  # every thread has read the old value before one replaces it
    tl.store(out + outputs, result, outputs < OUTPUTS)


@jit()
def _row_sums(
    x: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    gain: tl.tensor,
    PLUS_ONE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tl.tuple:
    """Each thread's part of each row's product with input × gain, and of the input's squares."""
    # The last axis is one thread's 16-byte load. Summing it at once keeps accumulators few.
    WHOLE: tl.constexpr = COLUMNS % 8 == 0
    columns = tl.arange(0, TILE_COLUMNS // 8)[None, :, None] * 8 + tl.arange(0, 8)[None, None, :]
    cells = rows[:, None, None] * COLUMNS + columns

    weights = load_runs(weight, cells, columns < COLUMNS, WHOLE, ONCE=True)
    await_inputs(OVERLAP)
    products = tl.zeros((rows.shape[0], TILE_COLUMNS // 8), tl.float32)
    squares = tl.zeros((1, TILE_COLUMNS // 8), tl.float32)
    for start in range(0, COLUMNS, TILE_COLUMNS):
        ahead = start + TILE_COLUMNS
        following = load_runs(weight, cells + ahead, columns + ahead < COLUMNS, WHOLE, ONCE=True)
        inside = columns + start < COLUMNS
        inputs = load_runs(x + start, columns, inside, WHOLE).to(tl.float32)
        if gain is not None:
            squares += tl.sum(inputs * inputs, 2)
            inputs *= gain_of(load_runs(gain + start, columns, inside, WHOLE), PLUS_ONE)
        products += tl.sum(weights.to(tl.float32) * inputs, 2)
        weights = following
    return products, squares
