"""The matrix product of several tokens: our kernel for a few, the vendor's library for many.

A few tokens are bound by reading the weights. There the kernel gains by starting while the one
before it ends, and by applying the activation itself.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inspan.core.spec import Activation
from inspan.kernels import activation as activations
from inspan.kernels.activation import activate
from inspan.kernels.matmul import matmul
from inspan.kernels.tiles import tunable
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, padded, target, tl

TOKEN_TILES = (16, 32, 64, 128)
_HOPPER_SHARED_BYTES = 200 << 10


class Tile(NamedTuple):
    tokens: int
    outputs: int
    columns: int
    stages: int


def _candidates(tokens: int, rows: int, columns: int, gated: bool) -> list[Tile | None]:
    shapes = (32, 128), (64, 64), (64, 128)
    return [None, *(Tile(tokens, *shape, stages) for shape in shapes for stages in (2, 4))]


@tunable(_candidates)
def tile_for(tokens: int, rows: int, columns: int, gated: bool) -> Tile | None:
    """`tokens` is one of TOKEN_TILES. None where the library is not known to be slower."""
    if not target().hopper:
        return Tile(tokens, 64, 64, 2) if tokens == TOKEN_TILES[0] else None
    stage_bytes = ((128 if gated else 64) + tokens) * 128 * 2
    return Tile(tokens, 64, 128, min(_HOPPER_SHARED_BYTES // stage_bytes, 8))


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gated: bool = False,
    in_parts: bool = False,
    activation: Activation | None = None,
) -> Tensor:
    """x @ weight.T + bias; if `gated`, or with an `activation`, through that too.

    `in_parts` allows a result of [parts, tokens, outputs], which `add_norm` adds up.
    """
    out = matmul(x, weight, bias)
    function = activations.chosen(activation, gated)
    return activations.reference(out, function, gated) if function else out


def product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gated: bool = False,
    in_parts: bool = False,
    activation: Activation | None = None,
) -> Tensor:
    tokens, columns = x.shape
    function = activations.chosen(activation, gated)
    size = max(padded(tokens), TOKEN_TILES[0])
    tile = tile_for(size, len(weight), columns, gated) if size in TOKEN_TILES else None
    if tile is None or x.dtype == torch.float32 or columns % tile.columns:
        out = matmul(x, weight, bias)
        return activations.activate_rows(out, function, gated) if function else out

    outputs = len(weight) // (2 if gated else 1)
    programs = ceil_div(outputs, tile.outputs)
    parts = _parts_to_fill_card(programs, columns // tile.columns) if in_parts else 1
    if parts > 1:
        out = x.new_empty(parts, tokens, outputs, dtype=torch.float32)
    else:
        out = x.new_empty(tokens, outputs)
    launch(
        _few_token_product,
        (programs, parts),
        *(x, weight, bias, out, tokens, outputs, columns, columns // parts),
        FUNCTION=function,
        GATED=gated,
        TILE_TOKENS=tile.tokens,
        TILE_OUTPUTS=tile.outputs,
        TILE_COLUMNS=tile.columns,
        num_warps=4,
        num_stages=tile.stages,
    )
    return out


def _parts_to_fill_card(programs: int, column_tiles: int) -> int:
    fitting = (n for n in (4, 2) if programs * n <= target().processors and column_tiles % n == 0)
    return next(fitting, 1)


@jit("tokens")
def _few_token_product(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    part_columns: tl.tensor,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    part = tl.program_id(1)
    token = tl.arange(0, TILE_TOKENS)
    output = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    row = tl.minimum(output, outputs - 1)[:, None]
    column = part * part_columns + tl.arange(0, TILE_COLUMNS)[None, :]
    inputs = x + tl.minimum(token, tokens - 1)[:, None] * columns + column
    weights = weight + row.to(tl.int64) * columns + column
    up_weights = weights + outputs * columns

    await_inputs(OVERLAP)
    # Weights go on the left, since a matrix unit takes narrow tiles only on the right.
    result = tl.zeros((TILE_OUTPUTS, TILE_TOKENS), tl.float32)
    up = tl.zeros((TILE_OUTPUTS, TILE_TOKENS), tl.float32)
    for start in range(0, part_columns, TILE_COLUMNS):
        right = tl.trans(tl.load(inputs + start))
        result = tl.dot(tl.load(weights + start, eviction_policy="evict_first"), right, result)
        if GATED:
            up = tl.dot(tl.load(up_weights + start, eviction_policy="evict_first"), right, up)

    if bias is not None:
        result += tl.where(part == 0, tl.load(bias + row).to(tl.float32), 0.0)
        if GATED:
            up += tl.load(bias + outputs + row).to(tl.float32)
    if FUNCTION is not None:
        result = activate(result, FUNCTION)
    if GATED:
        result *= up
    cells = (part * tokens + token)[None, :] * outputs + output[:, None]
    tl.store(out + cells, result, (token < tokens)[None, :] & (output < outputs)[:, None])
