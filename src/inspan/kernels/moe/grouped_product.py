"""Every expert's product with the tokens that chose it, in one launch."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inspan.core.model.spec import Activation
from inspan.kernels.linear.tile_product import tile_product
from inspan.kernels.moe.expert_routing import Groups
from inspan.kernels.packed import fp8_inputs, tile_sums
from inspan.kernels.packed.layout import Matrix, Packed
from inspan.kernels.packed.planes import kernel_packing, operand
from inspan.kernels.packed.reorder import reorder
from inspan.kernels.tiles import tunable
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, padded, target, tl


class Tile(NamedTuple):
    pairs: int
    outputs: int
    columns: int
    warps: int
    stages: int


def _candidates(pairs: int, columns: int, gated: bool, value_bytes: int) -> list[Tile]:
    shapes = [(32, 256, 4), (64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 64, 8), (128, 32, 8)]
    if value_bytes == 1:
        shapes = [(64, fp8_inputs.TILE_COLUMNS, 4), (128, fp8_inputs.TILE_COLUMNS, 8)]
    return [Tile(pairs, *shape, stages) for shape in shapes for stages in (2, 3, 4, 6)]


@tunable("grouped_product", _candidates)
def tile_for(pairs: int, columns: int, gated: bool, value_bytes: int) -> Tile:
    """`pairs` is what suits the number that an expert gets on average: 16, 64 or 128."""
    if value_bytes == 4:
        return Tile(16, 32, 32, 4, 2)
    if value_bytes == 1:
        return Tile(min(pairs, 64), 64, fp8_inputs.TILE_COLUMNS, 4, 4 if target().hopper else 2)
    if not target().hopper:
        return Tile(16, 64, 64, 4, 2) if pairs == 16 else Tile(64, 64, 32, 4, 2)
    if pairs == 128:
        return Tile(128, 128, 64, 8, 4)
    stages = 4 if pairs == 16 else 3
    return Tile(pairs, 64, 128, 4, stages + gated)


@tunable("packed_grouped_product", lambda pairs, *_: tile_sums.candidates(pairs))
def packed_tile_for(pairs: int, columns: int, bits: int) -> tile_sums.PackedTile:
    return tile_sums.default_tile(pairs, 0, bits, False)


def grouped_product(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    experts: Tensor,
    groups: Groups,
    average: int,
    gated: bool = False,
    activation: Activation | None = None,
    places: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """A row for each pair, from `x` with a row for each token or for each pair.

    With `places`, that says where each expert lies in `weight`. If it is -1, the expert's rows of
    `out` are left as they are.
    """
    held, (rows, columns) = len(groups.counts), weight.shape[1:]
    pair_count, outputs = experts.numel(), rows // 2 if gated else rows
    if out is None:
        out = x.new_empty(pair_count, outputs)
    x, x_scales = fp8_inputs.inputs_for(reorder(x, weight, experts), weight)
    tile: Tile | tile_sums.PackedTile
    if isinstance(weight, Packed) and x_scales is None:
        # Room for twice the average, since an expert's second tile unpacks its weights again.
        size = 16 if x.dtype == torch.float32 else tile_sums.token_tile(2 * average or 1)
        tile = packed_tile_for(size, columns, kernel_packing(weight.packing).bits)
        pairs, each = tile.tokens, tile.rows // (1 + gated)
        options = tile_sums.launch_options(tile, weight, x.dtype)
    else:
        size = 16 if average <= 8 else 64 if average <= 64 else 128
        tile = tile_for(size, columns, gated, x.element_size())
        pairs, each = tile.pairs, tile.outputs
        options = {"PLAN": None, "num_warps": tile.warps, "num_stages": tile.stages}
    most_tiles = min(pair_count, held + pair_count // pairs)
    values, packing = operand(weight)
    launch(
        _grouped_product,
        (ceil_div(outputs, each), most_tiles),
        *(x, x_scales, values, bias, *groups, places, out, groups.members.shape[1]),
        FUNCTION=activation,
        PACKING=packing,
        HELD=held,
        OUTPUTS=outputs,
        COLUMNS=columns,
        PAIRS_A_ROW=pair_count // len(x),
        GATED=gated,
        TILE_HELD=padded(held),
        TILE_PAIRS=pairs,
        TILE_OUTPUTS=each,
        TILE_COLUMNS=tile.columns,
        **options,
    )
    return out


@jit("tokens")
def _grouped_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    FUNCTION: tl.constexpr,
    PACKING: tl.constexpr,
    HELD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    GATED: tl.constexpr,
    TILE_HELD: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PLAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    # The experts' tiles of pairs lie end to end, and this program finds whose tile it has.
    experts = tl.arange(0, TILE_HELD)
    sizes = tl.load(counts + experts, experts < HELD, other=0)
    tiles = tl.cdiv(sizes, TILE_PAIRS)
    is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(1)
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= HELD:
        return
    place = expert
    if places is not None:
        place = tl.load(places + expert)
        if place < 0:
            return
        if bias is not None:
            bias += (expert - place) * (2 if GATED else 1) * OUTPUTS
    own_tile = tl.program_id(1) - tl.sum(tl.where(is_earlier, tiles, 0))
    member = own_tile * TILE_PAIRS + tl.arange(0, TILE_PAIRS)
    size = tl.load(counts + expert)
    pair = tl.load(members + expert * tokens + tl.minimum(member, size - 1)).to(tl.int64)

    output = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    row = place.to(tl.int64) * (2 if GATED else 1) * OUTPUTS + tl.minimum(output, OUTPUTS - 1)
    result = tile_product(
        *(x, x_scales, pair // PAIRS_A_ROW, weight, bias, row, OUTPUTS, COLUMNS, 0, COLUMNS),
        *(FUNCTION, GATED, PACKING, TILE_COLUMNS, COLUMNS % TILE_COLUMNS == 0, PLAN),
        OVERLAP=False,
        EVICTION="",
    )
    wanted = (member < size)[None, :] & (output < OUTPUTS)[:, None]
    tl.store(out + pair[None, :] * OUTPUTS + output[:, None], result, wanted)
