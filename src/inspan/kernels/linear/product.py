"""The matrix product of several tokens: our kernel for a few, the vendor's library for many.

A few tokens are bound by reading the weights. There the kernel gains by starting while the one
before it ends, and by applying the activation itself.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inspan.core.model.spec import Activation
from inspan.kernels.linear import activation as activations
from inspan.kernels.linear import gated_prompt
from inspan.kernels.linear.blas import matmul
from inspan.kernels.linear.tile_product import tile_product
from inspan.kernels.packed import fp8_inputs, tile_sums
from inspan.kernels.packed.layout import Matrix, Packed
from inspan.kernels.packed.many_tokens import library_product, library_takes_fp8
from inspan.kernels.packed.planes import kernel_packing, operand
from inspan.kernels.packed.reorder import reorder
from inspan.kernels.packed.tile_sums import PackedTile
from inspan.kernels.tiles import tunable
from inspan.kernels.toolchain import ceil_div, jit, launch, padded, target, tl

TOKEN_TILES = (16, 32, 64, 128)
_HOPPER_SHARED_BYTES = 200 << 10
_MOST_PARTS = 4  # for each of a crowd
_MOST_UNPACKING_TOKENS = 256  # past this, unpacking once beats unpacking for each tile of tokens


class Tile(NamedTuple):
    tokens: int
    outputs: int
    columns: int
    stages: int
    warps: int = 4
    crowd: int = 1  # how many programs fit on a processor


def _candidates(tokens: int, rows: int, columns: int, gated: bool) -> list[Tile | None]:
    shapes = (32, 128), (64, 64), (64, 128)
    return [None, *(Tile(tokens, *shape, stages) for shape in shapes for stages in (2, 4))]


@tunable("product", _candidates)
def tile_for(tokens: int, rows: int, columns: int, gated: bool) -> Tile | None:
    """`tokens` is one of TOKEN_TILES. None where the library is not known to be slower."""
    if not target().hopper:
        return Tile(tokens, 64, 64, 2) if tokens == TOKEN_TILES[0] else None
    stage_bytes = ((128 if gated else 64) + tokens) * 128 * 2
    return Tile(tokens, 64, 128, min(_HOPPER_SHARED_BYTES // stage_bytes, 8))


def _fp8_candidates(tokens: int, rows: int, columns: int, gated: bool, fp8: bool) -> list[Tile]:
    shapes = [(64, 3, 4), (64, 5, 4), (128, 3, 8)]
    return [Tile(tokens, n, fp8_inputs.TILE_COLUMNS, *rest) for n, *rest in shapes]


@tunable("product", _fp8_candidates)
def fp8_tile_for(tokens: int, rows: int, columns: int, gated: bool, fp8: bool) -> Tile:
    """For inputs in fp8 too. `fp8` is always true, and keeps the keys apart from `tile_for`'s."""
    if not target().hopper:
        return Tile(min(tokens, 64), 64, fp8_inputs.TILE_COLUMNS, 2)
    stage_bytes = ((128 if gated else 64) + tokens) * fp8_inputs.TILE_COLUMNS
    return Tile(tokens, 64, fp8_inputs.TILE_COLUMNS, min(_HOPPER_SHARED_BYTES // stage_bytes, 8))


@tunable("packed_product", lambda tokens, *_: tile_sums.candidates(tokens))
def packed_tile_for(tokens: int, rows: int, columns: int, bits: int, has_steps: bool) -> PackedTile:
    return tile_sums.default_tile(tokens, rows, bits, has_steps)


def reference(
    x: Tensor,
    weight: Matrix,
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
    weight: Matrix,
    bias: Tensor | None,
    gated: bool = False,
    in_parts: bool = False,
    activation: Activation | None = None,
) -> Tensor:
    dtype, function = x.dtype, activations.chosen(activation, gated)
    x, x_scales = fp8_inputs.inputs_for(reorder(x, weight), weight)
    tile = _choose_tile(x, weight, gated, dtype)
    if isinstance(tile, PackedTile) and _room(len(x), len(weight), tile.rows, tile) > 1:
        out = _run(x, x_scales, weight, bias, dtype, tile, in_parts=True)  # worth a second launch
    elif tile is not None:
        return _run(x, x_scales, weight, bias, dtype, tile, in_parts, function, gated)
    elif isinstance(weight, Packed):
        out = library_product(x, x_scales, weight, bias, dtype)
    elif function and gated and bias is None and gated_prompt.suits(x, weight):
        return gated_prompt.gated_product(x, weight, function)
    else:
        out = matmul(x, weight, bias)
    is_finished = function is None and (in_parts or out.ndim == 2)
    return out if is_finished else activations.activate_rows(out, function, gated, dtype)


def _room(tokens: int, outputs: int, each: int, tile: Tile | PackedTile) -> int:
    """Into how many parts the columns can be split before the card is full."""
    programs = ceil_div(outputs, each) * ceil_div(tokens, tile.tokens)
    return min(max(target().processors * tile.crowd // programs, 1), _MOST_PARTS * tile.crowd)


def _run(
    x: Tensor,
    x_scales: Tensor | None,
    weight: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    tile: Tile | PackedTile,
    in_parts: bool,
    function: Activation | None = None,
    gated: bool = False,
) -> Tensor:
    (tokens, columns), outputs = x.shape, len(weight) // (2 if gated else 1)
    values, packing = operand(weight)
    if isinstance(tile, PackedTile):
        each, options = tile.rows // (1 + gated), tile_sums.launch_options(tile, weight, dtype)
    else:
        each, options = (
            tile.outputs,
            {"PLAN": None, "num_warps": tile.warps, "num_stages": tile.stages},
        )
    steps = ceil_div(columns, tile.columns)
    part_steps = ceil_div(steps, _room(tokens, outputs, each, tile) if in_parts else 1)
    if (parts := ceil_div(steps, part_steps)) > 1:
        out = x.new_empty(parts, tokens, outputs, dtype=torch.float32)
    else:
        out = x.new_empty(tokens, outputs, dtype=dtype)
    launch(
        _few_token_product,
        (ceil_div(outputs, each) * ceil_div(tokens, tile.tokens), parts),
        *(x, x_scales, values, bias, out, tokens, outputs, columns, part_steps * tile.columns),
        FUNCTION=function,
        GATED=gated,
        PACKING=packing,
        EVEN=isinstance(tile, Tile) and columns % tile.columns == 0,
        LONG_OFFSETS=max(x.numel(), out.numel()) >= 1 << 31,
        TILE_TOKENS=tile.tokens,
        TILE_OUTPUTS=each,
        TILE_COLUMNS=tile.columns,
        **options,
    )
    return out


def _choose_tile(
    x: Tensor, weight: Matrix, gated: bool, dtype: torch.dtype
) -> Tile | PackedTile | None:
    tokens, columns = x.shape
    size = max(padded(tokens), TOKEN_TILES[0])
    if dtype == torch.float32:
        return None
    if not isinstance(weight, Packed):
        tile = tile_for(size, len(weight), columns, gated) if size in TOKEN_TILES else None
        return tile if tile and columns % tile.columns == 0 else None
    if x.dtype == dtype:
        if tokens > _MOST_UNPACKING_TOKENS:
            return None
        kind = kernel_packing(weight.packing).bits, weight.steps is not None
        return packed_tile_for(tile_sums.token_tile(tokens), len(weight), columns, *kind)
    # PyTorch's fp8 product takes a scale for each row on these terms alone.
    fits = dtype == torch.bfloat16 and not weight.packing.block and len(weight) % 16 == 0
    if size not in TOKEN_TILES and fits and library_takes_fp8(x.device, x.dtype):
        return None
    return fp8_tile_for(min(size, TOKEN_TILES[-1]), len(weight), columns, gated, True)


@jit("tokens")
def _few_token_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    part_columns: tl.tensor,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    PACKING: tl.constexpr,
    EVEN: tl.constexpr,
    LONG_OFFSETS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PLAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Programs that share weights are neighbours, so that all but one find them in the cache.
    token_tiles, part = tl.cdiv(tokens, TILE_TOKENS), tl.program_id(1)
    token = tl.program_id(0) % token_tiles * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    output = tl.program_id(0) // token_tiles * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    if LONG_OFFSETS:
        token = token.to(tl.int64)
    result = tile_product(
        *(x, x_scales, tl.minimum(token, tokens - 1)),
        *(weight, bias, tl.minimum(output, outputs - 1), outputs),
        *(columns, part * part_columns, tl.minimum((part + 1) * part_columns, columns)),
        *(FUNCTION, GATED, PACKING, TILE_COLUMNS, EVEN, PLAN, OVERLAP),
        EVICTION="evict_first",
    )
    cells = (part * tokens + token)[None, :] * outputs + output[:, None]
    tl.store(out + cells, result, (token < tokens)[None, :] & (output < outputs)[:, None])
