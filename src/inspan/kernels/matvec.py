"""One token's matrix product, with the norm before it and the activation or residual after it.

Decoding one stream is bound by reading the weights, so all else is folded into that read.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from inspan.core.spec import Activation
from inspan.kernels import activation as activations
from inspan.kernels import norm as rms
from inspan.kernels.activation import activate
from inspan.kernels.matmul import matmul
from inspan.kernels.norm import Norm, gain_of
from inspan.kernels.tiles import tunable
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, padded, target, tl


class Tile(NamedTuple):
    rows: int
    columns: int
    threads: int


def _candidates(rows: int, columns: int) -> list[Tile]:
    """A thread takes one or two 16-byte loads from each row."""
    widths = {min(padded(columns), width) for width in (1024, 2048, 4096)}
    return [
        Tile(height, width, max(width // values, 64))
        for height in (2, 4, 8)
        for width in sorted(widths)
        for values in (8, 16)
    ]


@tunable(_candidates)
def tile_for(rows: int, columns: int) -> Tile:
    if columns <= 1024:
        return Tile(8, padded(columns), 128)
    if rows <= 1024 or (rows >= 16384 and columns % 4096 == 0):
        return Tile(2, 2048, 128) if columns <= 2048 else Tile(2, 4096, 256)
    return Tile(8, 2048, 128 if columns <= 2048 else 256)


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None = None,
    gated: bool = False,
    add_to: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    out = matmul(rms.reference(x, None, norm) if norm else x, weight, bias)
    if function := activations.chosen(activation, gated):
        out = activations.reference(out, function, gated)
    return out if add_to is None else add_to.add_(out)


def matvec(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None = None,
    gated: bool = False,
    add_to: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    if norm and norm.bias is not None:  # its mean is needed before the first product
        x, norm = rms.add_norm(x, None, norm), None
    rows, columns = weight.shape
    outputs = rows // 2 if gated else rows
    out = x.new_empty(1, outputs) if add_to is None else add_to
    tile = tile_for(rows, columns)
    launch(
        _matvec,
        (ceil_div(rows, tile.rows),),
        *(x, weight, bias, out),
        *(norm[:3] if norm else (None, 0.0, False)),
        FUNCTION=activations.chosen(activation, gated),
        OUTPUTS=outputs,
        COLUMNS=columns,
        GATED=gated,
        ADD=add_to is not None,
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
    gain: tl.tensor,
    eps: tl.tensor,
    PLUS_ONE: tl.constexpr,
    FUNCTION: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # A gated output takes two rows, one from each half of the weight.
    PARTS: tl.constexpr = 2 if GATED else 1
    first = tl.program_id(0) * (TILE_ROWS // PARTS)
    lanes = tl.arange(0, TILE_ROWS)
    rows = tl.minimum(first + lanes // PARTS, OUTPUTS - 1) + lanes % PARTS * OUTPUTS
    # The last axis is one thread's 16-byte load. Summing it at once keeps accumulators few.
    # Triton spreads threads over the first axis. With the rows there, weights and inputs would
    # get different layouts, and every weight would pass through shared memory.
    columns = tl.arange(0, TILE_COLUMNS // 8)[:, None, None] * 8 + tl.arange(0, 8)[None, None, :]
    pointers = weight + rows.to(tl.int64)[None, :, None] * COLUMNS + columns

    weights = tl.load(pointers, columns < COLUMNS, other=0.0, eviction_policy="evict_first")
    await_inputs(OVERLAP)
    products = tl.zeros((TILE_COLUMNS // 8, TILE_ROWS), tl.float32)
    squares = tl.zeros((TILE_COLUMNS // 8, 1), tl.float32)
    for start in range(0, COLUMNS, TILE_COLUMNS):
        ahead = start + TILE_COLUMNS
        next_weights = tl.load(
            pointers + ahead, columns + ahead < COLUMNS, other=0.0, eviction_policy="evict_first"
        )
        inside = columns + start < COLUMNS
        inputs = tl.load(x + start + columns, inside, other=0.0).to(tl.float32)
        if gain is not None:
            squares += tl.sum(inputs * inputs, 2)
            inputs *= gain_of(tl.load(gain + start + columns, inside, other=0.0), PLUS_ONE)
        products += tl.sum(weights.to(tl.float32) * inputs, 2)
        weights = next_weights

    result = tl.sum(products, 0)
    if gain is not None:
        result *= tl.rsqrt(tl.sum(squares, 0) / COLUMNS + eps)
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (TILE_ROWS // 2, 2)))
        result = activate(gate, FUNCTION) * up
    elif FUNCTION is not None:
        result = activate(result, FUNCTION)
    outputs = first + tl.arange(0, TILE_ROWS // PARTS)
    if ADD:
        result += tl.load(out + outputs, outputs < OUTPUTS, other=0.0).to(tl.float32)
        tl.debug_barrier()  # every thread has read the old value before one replaces it
    tl.store(out + outputs, result, outputs < OUTPUTS)
