"""Choosing each token's experts, and listing each expert's tokens, without the host.

A pair is one token with one of its experts, numbered token × active + choice.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels.toolchain import await_inputs, jit, launch, padded, tl

_SCAN_BLOCK = 1024


class Routing(NamedTuple):
    active: int  # experts for each token
    renormalise: bool  # whether their shares are scaled to add up to one
    first: int  # the experts that this rank holds
    held: int
    sigmoid: bool = False  # these are as in `ExpertsSpec`
    score_bias: Tensor | None = None  # [experts], in float32
    groups: int = 1
    active_groups: int = 1
    scale: float = 1.0


class Pairs(NamedTuple):
    experts: Tensor  # [tokens, active], counted from the first held; -1 if not held
    shares: Tensor  # [tokens, active]


class Groups(NamedTuple):
    members: Tensor  # [held, tokens]: each expert's pairs, and garbage after them
    counts: Tensor  # [held]


def reference(logits: Tensor, routing: Routing) -> Pairs:
    odds = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(dim=1)
    merits = odds if routing.score_bias is None else odds + routing.score_bias
    if routing.groups > 1:
        grouped = merits.unflatten(1, (routing.groups, -1))
        totals = grouped.topk(1 if routing.score_bias is None else 2).values.sum(2)
        losers = totals.argsort(dim=1, descending=True, stable=True)[:, routing.active_groups :]
        merits = grouped.scatter(1, losers[..., None].expand(-1, -1, grouped.shape[2]), -math.inf)
    experts = merits.flatten(1).topk(routing.active).indices
    shares = odds.gather(1, experts)
    if routing.renormalise:
        shares /= shares.sum(dim=1, keepdim=True) + 1e-20  # sigmoids may all be zero
    if routing.scale != 1:
        shares *= routing.scale
    experts = experts.int() - routing.first
    return Pairs(experts.masked_fill_((experts < 0) | (experts >= routing.held), -1), shares)


def choose_experts(logits: Tensor, routing: Routing, slots: Tensor | None) -> Pairs:
    """A padding token, whose slot is below zero, gets none, so that it reads no weights."""
    tokens, count = logits.shape
    experts = logits.new_empty(tokens, routing.active, dtype=torch.int32)
    pairs = Pairs(experts, torch.empty_like(experts, dtype=torch.float32))
    launch(
        _choose_experts,
        (tokens,),
        *(logits, routing.score_bias, slots, *pairs, routing.first, routing.held),
        STRIDE=logits.stride(0),
        COUNT=count,
        ACTIVE=routing.active,
        RENORMALISE=routing.renormalise,
        SIGMOID=routing.sigmoid,
        GROUPS=routing.groups,
        ACTIVE_GROUPS=routing.active_groups,
        SCALE=routing.scale,
        TILE_GROUPS=padded(routing.groups),
        TILE_COUNT=padded(count),
        TILE_ACTIVE=padded(routing.active),
        num_warps=1,
    )
    return pairs


def group_by_expert(pairs: Pairs, held: int) -> Groups:
    experts = pairs.experts
    groups = Groups(experts.new_empty(held, len(experts)), experts.new_empty(held))
    launch(
        _group_by_expert,
        (held,),
        *(experts, *groups, len(experts), experts.numel()),
        BLOCK=_SCAN_BLOCK,
    )
    return groups


@jit("first", "held")
def _choose_experts(
    logits: tl.tensor,
    score_bias: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    first: tl.tensor,
    held: tl.tensor,
    STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    ACTIVE: tl.constexpr,
    RENORMALISE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    ACTIVE_GROUPS: tl.constexpr,
    SCALE: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE_COUNT: tl.constexpr,
    TILE_ACTIVE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    candidates, choices = tl.arange(0, TILE_COUNT), tl.arange(0, TILE_ACTIVE)
    if slots is not None:
        held = tl.where(tl.load(slots + token) >= 0, held, 0)
    await_inputs(OVERLAP)
    scores = tl.load(logits + token * STRIDE + candidates, candidates < COUNT, other=float("-inf"))
    if SIGMOID:
        odds = tl.sigmoid(scores.to(tl.float32))
        total = 1.0
    else:
        odds = tl.exp(scores.to(tl.float32) - tl.max(scores).to(tl.float32))
        total = tl.sum(odds)
    chosen = tl.full((TILE_ACTIVE,), -1, tl.int32)
    chosen_odds = tl.zeros((TILE_ACTIVE,), tl.float32)
    if score_bias is None and GROUPS == 1:
        # Odds sort as their bits do, and a warp finds the largest integer in one instruction.
        bits = tl.where(odds >= 0, odds.to(tl.int32, bitcast=True), -1)  # no NaN is chosen
        for choice in tl.static_range(ACTIVE):
            best = tl.max(bits)
            expert = tl.min(tl.where((bits == best) & (best >= 0), candidates, COUNT))
            own_odds = best.to(tl.float32, bitcast=True)
            chosen = tl.where(choices == choice, expert - first, chosen)
            chosen_odds = tl.where(choices == choice, own_odds, chosen_odds)
            bits = tl.where(candidates == expert, -1, bits)
    else:
        merits = odds / total
        if score_bias is not None:
            merits += tl.load(score_bias + candidates, candidates < COUNT, other=float("-inf"))
        if GROUPS > 1:
            merits = _in_best_groups(
                merits,
                candidates,
                COUNT // GROUPS,
                ACTIVE_GROUPS,
                score_bias is not None,
                GROUPS,
                TILE_GROUPS,
            )
        for choice in tl.static_range(ACTIVE):
            # In a row of NaNs the best may be one that is ruled out, and none must be taken twice.
            is_best = (merits == tl.max(merits)) & (merits > float("-inf"))
            expert = tl.min(tl.where(is_best, candidates, COUNT))
            own_odds = tl.sum(tl.where(candidates == expert, odds, 0.0))
            chosen = tl.where(choices == choice, expert - first, chosen)
            chosen_odds = tl.where(choices == choice, own_odds, chosen_odds)
            merits = tl.where(candidates == expert, float("-inf"), merits)
    if RENORMALISE:
        total = tl.sum(chosen_odds)
        if SIGMOID:
            total += 1e-20
    if SCALE != 1:
        chosen_odds *= SCALE
    pairs = token * ACTIVE + choices
    tl.store(
        experts + pairs, tl.where((chosen >= 0) & (chosen < held), chosen, -1), choices < ACTIVE
    )
    tl.store(shares + pairs, chosen_odds / total, choices < ACTIVE)


@jit()
def _in_best_groups(
    merits: tl.tensor,
    candidates: tl.tensor,
    SIZE: tl.constexpr,
    ACTIVE: tl.constexpr,
    BY_TWO: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The merits, with minus infinity outside the ACTIVE best groups of SIZE."""
    groups = tl.arange(0, TILE)
    is_member = (candidates[None, :] // SIZE == groups[:, None]) & (groups[:, None] < GROUPS)
    own = tl.where(is_member, merits[None, :], float("-inf"))
    totals = tl.max(own, 1)
    if BY_TWO:
        best = tl.min(tl.where(own == totals[:, None], candidates[None, :], SIZE * GROUPS), 1)
        totals += tl.max(tl.where(candidates[None, :] == best[:, None], float("-inf"), own), 1)
    is_tied = (totals[None, :] == totals[:, None]) & (groups[None, :] < groups[:, None])
    places = tl.sum(((totals[None, :] > totals[:, None]) | is_tied).to(tl.int32), 1)
    return tl.max(tl.where(places[:, None] < ACTIVE, own, float("-inf")), 0)


@jit("tokens", "pair_count")
def _group_by_expert(
    experts: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    pair_count: tl.tensor,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    await_inputs(OVERLAP)
    count = 0
    for start in range(0, pair_count, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        is_member = tl.load(experts + pairs, pairs < pair_count, other=-1) == expert
        reached = count + tl.cumsum(is_member.to(tl.int32), 0)
        tl.store(members + expert * tokens + reached - 1, pairs, is_member)
        count = tl.max(reached)
    tl.store(counts + expert, count)
