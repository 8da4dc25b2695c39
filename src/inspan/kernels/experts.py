"""A mixture of gated feed-forward experts: two grouped products, then each token's sum."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels import expert_routing, product
from inspan.kernels.activation import gate_with_silu
from inspan.kernels.expert_routing import Groups, Routing, choose_experts, group_by_expert
from inspan.kernels.tiles import tunable
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, padded, target, tl

_SUM_BLOCK = 512


class Experts(NamedTuple):
    gate_up: Tensor  # [held, 2 × width, hidden]
    down: Tensor  # [held, hidden, width]
    routing: Routing


class Tile(NamedTuple):
    pairs: int
    outputs: int
    columns: int
    warps: int
    stages: int


def _candidates(pairs: int, columns: int, gated: bool, value_bytes: int) -> list[Tile]:
    shapes = [(32, 256, 4), (64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 64, 8), (128, 32, 8)]
    return [Tile(pairs, *shape, stages) for shape in shapes for stages in (2, 3, 4, 6)]


@tunable(_candidates)
def tile_for(pairs: int, columns: int, gated: bool, value_bytes: int) -> Tile:
    """`pairs` is what suits the number that an expert gets on average: 16, 64 or 128."""
    if value_bytes == 4:
        return Tile(16, 32, 32, 4, 2)
    if not target().hopper:
        return Tile(16, 64, 64, 4, 2) if pairs == 16 else Tile(64, 64, 32, 4, 2)
    if pairs == 128:
        return Tile(128, 128, 64, 8, 4)
    stages = 4 if pairs == 16 else 3
    return Tile(pairs, 64, 128, 4, stages + gated)


def reference(
    x: Tensor,
    logits: Tensor,
    experts: Experts,
    places: Tensor | None,
    add_to: Tensor | None,
    project: Callable[..., Tensor] = product.reference,
) -> Tensor:
    """The held experts' part of each token's output, added to `add_to` if there is one.

    `places` is the step's, if it may have padding tokens. Their output means nothing.
    """
    chosen, shares = expert_routing.reference(logits, experts.routing)
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen[chosen >= 0].unique().tolist():
        tokens, choices = (chosen == expert).nonzero(as_tuple=True)
        inner = project(x[tokens], experts.gate_up[expert], None, gated=True)
        own = project(inner, experts.down[expert], None)
        out.index_add_(0, tokens, own * shares[tokens, choices, None])
    return out.to(x.dtype) if add_to is None else add_to.add_(out)


def mix_experts(
    x: Tensor, logits: Tensor, experts: Experts, places: Tensor | None, add_to: Tensor | None
) -> Tensor:
    routing, (tokens, hidden) = experts.routing, x.shape
    pairs = choose_experts(logits, routing, places)
    groups = group_by_expert(pairs, routing.held)
    pair_count = tokens * routing.active
    average = pair_count // logits.shape[1]
    inner = _project_groups(x, experts.gate_up, groups, pair_count, average, gated=True)
    outputs = _project_groups(inner, experts.down, groups, pair_count, average, gated=False)
    out = torch.empty_like(x) if add_to is None else add_to
    launch(
        _sum_pairs,
        (tokens, ceil_div(hidden, _SUM_BLOCK)),
        *(outputs, *pairs, out),
        WIDTH=hidden,
        ACTIVE=routing.active,
        ADD=add_to is not None,
        BLOCK=_SUM_BLOCK,
        num_warps=target().warps(_SUM_BLOCK // 8),
    )
    return out


def _project_groups(
    x: Tensor, weight: Tensor, groups: Groups, pair_count: int, average: int, gated: bool
) -> Tensor:
    """A row for each pair. `x` has a row for each token if `gated`, and else for each pair."""
    held, rows, columns = weight.shape
    outputs = rows // 2 if gated else rows
    out = x.new_empty(pair_count, outputs)
    tile_pairs = 16 if average <= 8 else 64 if average <= 64 else 128
    tile = tile_for(tile_pairs, columns, gated, x.element_size())
    most_tiles = min(pair_count, held + pair_count // tile.pairs)
    launch(
        _grouped_product,
        (ceil_div(outputs, tile.outputs), most_tiles),
        *(x, weight, *groups, out, groups.members.shape[1]),
        HELD=held,
        OUTPUTS=outputs,
        COLUMNS=columns,
        PAIRS_A_ROW=pair_count // len(x),
        GATED=gated,
        TILE_HELD=padded(held),
        TILE_PAIRS=tile.pairs,
        TILE_OUTPUTS=tile.outputs,
        TILE_COLUMNS=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@jit("tokens")
def _grouped_product(
    x: tl.tensor,
    weight: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    HELD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    GATED: tl.constexpr,
    TILE_HELD: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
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
    own_tile = tl.program_id(1) - tl.sum(tl.where(is_earlier, tiles, 0))
    member = own_tile * TILE_PAIRS + tl.arange(0, TILE_PAIRS)
    size = tl.load(counts + expert)
    pair = tl.load(members + expert * tokens + tl.minimum(member, size - 1)).to(tl.int64)

    output = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    row = expert.to(tl.int64) * (2 if GATED else 1) * OUTPUTS + tl.minimum(output, OUTPUTS - 1)
    column = tl.arange(0, TILE_COLUMNS)[None, :]
    inputs = x + (pair // PAIRS_A_ROW)[:, None] * COLUMNS + column
    weights = weight + row[:, None] * COLUMNS + column
    result = tl.zeros((TILE_OUTPUTS, TILE_PAIRS), tl.float32)
    up = tl.zeros((TILE_OUTPUTS, TILE_PAIRS), tl.float32)
    for start in range(0, COLUMNS, TILE_COLUMNS):
        inside = (column + start < COLUMNS) | (COLUMNS % TILE_COLUMNS == 0)
        right = tl.trans(tl.load(inputs + start, inside, other=0.0))
        left = tl.load(weights + start, inside, other=0.0)
        result = tl.dot(left, right, result, input_precision="ieee")
        if GATED:
            left = tl.load(weights + OUTPUTS * COLUMNS + start, inside, other=0.0)
            up = tl.dot(left, right, up, input_precision="ieee")
    if GATED:
        result = gate_with_silu(result, up)
    wanted = (member < size)[None, :] & (output < OUTPUTS)[:, None]
    tl.store(out + pair[None, :] * OUTPUTS + output[:, None], result, wanted)


@jit()
def _sum_pairs(
    outputs: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVE: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    await_inputs(OVERLAP)
    total = tl.zeros((BLOCK,), tl.float32)
    if ADD:
        total += tl.load(out + token * WIDTH + columns, inside, other=0.0)
    for choice in tl.static_range(ACTIVE):
        pair = token * ACTIVE + choice
        values = tl.load(outputs + pair * WIDTH + columns, inside, other=0.0).to(tl.float32)
        total += tl.where(tl.load(experts + pair) >= 0, values * tl.load(shares + pair), 0.0)
    tl.store(out + token * WIDTH + columns, total, inside)
