"""A mixture of feed-forward experts: two grouped products, then each token's sum."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from inspan.core.model.spec import Activation
from inspan.kernels.linear import product
from inspan.kernels.linear.matvec import matvec
from inspan.kernels.moe import expert_routing
from inspan.kernels.moe.expert_routing import Routing, choose_experts, group_by_expert
from inspan.kernels.moe.grouped_product import grouped_product
from inspan.kernels.packed.layout import Matrix, Packed
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, target, tl

_SUM_BLOCK = 256


class ExpertCache(Protocol):
    """For experts in host memory. Part 0 is `gate_up`, and part 1 is `down`."""

    def fetch(self, chosen: Tensor) -> None:
        """Bring `Pairs.experts` to the card."""

    def borrow(self, part: int) -> list[tuple[Matrix, Tensor]]:
        """Matrices on the card, each with every expert's place in it, or -1."""

    def release(self, part: int) -> None:
        """Its last use has been queued."""


class Experts(NamedTuple):
    gate_up: Matrix  # [held, 2 × width, hidden]
    down: Matrix  # [held, hidden, width]
    routing: Routing
    gate_up_bias: Tensor | None = None  # [held, 2 × width]
    down_bias: Tensor | None = None
    activation: Activation = "silu"
    shared_gated: bool = True  # whether a shared expert has a gate, which is the last logit
    scales: Tensor | None = None  # [held]: what each one's output is multiplied by
    gated: bool = True  # if not, `gate_up` has only the rows of `up`
    cache: ExpertCache | None = None  # through which the two matrices are then read


def reference(
    x: Tensor,
    logits: Tensor,
    experts: Experts,
    slots: Tensor | None,
    add_to: Tensor | None,
    shared: Tensor | None = None,
    project: Callable[..., Tensor] = product.reference,
) -> Tensor:
    """The held experts' part of each token's output, added to `add_to` if there is one.

    `slots` is the step's, if it may have padding tokens. Their output means nothing.
    `shared` is the output of an expert that every token takes.
    """
    out = torch.zeros_like(x, dtype=torch.float32)
    if shared is not None and experts.shared_gated:
        out += shared * logits[:, -1:].sigmoid()
        logits = logits[:, :-1]
    elif shared is not None:
        out += shared
    chosen, shares = expert_routing.reference(logits, experts.routing)
    if experts.scales is not None:
        shares = shares * experts.scales[chosen]
    if cache := experts.cache:
        cache.fetch(chosen)
    for expert in chosen[chosen >= 0].unique().tolist():
        tokens, choices = (chosen == expert).nonzero(as_tuple=True)
        first, second = (
            (_matrix_of(experts, part, expert), None if bias is None else bias[expert])
            for part, bias in enumerate(experts[3:5])
        )
        inner = project(x[tokens], *first, gated=experts.gated, activation=experts.activation)
        out.index_add_(0, tokens, project(inner, *second) * shares[tokens, choices, None])
    if cache:
        cache.release(0)
        cache.release(1)
    return out.to(x.dtype) if add_to is None else add_to.add_(out)


def _matrix_of(experts: Experts, part: int, expert: int) -> Matrix:
    whole = experts.down if part else experts.gate_up
    if experts.cache is None:
        return whole[expert]
    ((matrix, place),) = (
        (matrix, place)
        for matrix, places in experts.cache.borrow(part)
        if (place := int(places[expert])) >= 0
    )
    own, original = matrix[place], whole[expert]
    if isinstance(own, Packed) and isinstance(original, Packed):
        return dataclasses.replace(own, order=original.order)
    return own


def mix_experts(
    x: Tensor,
    logits: Tensor,
    experts: Experts,
    slots: Tensor | None,
    add_to: Tensor | None,
    shared: Tensor | None = None,
) -> Tensor:
    routing, (tokens, hidden) = experts.routing, x.shape
    count = logits.shape[1] - (shared is not None and experts.shared_gated)
    pairs = choose_experts(logits[:, :count], routing, slots)
    project: Callable[..., Tensor]
    if tokens == 1:
        project = partial(matvec, experts=pairs.experts)
    else:
        groups = group_by_expert(pairs, routing.held)
        average = pairs.experts.numel() // count
        project = partial(grouped_product, experts=pairs.experts, groups=groups, average=average)
    first = second = project
    if cache := experts.cache:
        cache.fetch(pairs.experts)
        first, second = (partial(_from_cache, project, cache, part) for part in (0, 1))
    elif tokens == 1:
        second = partial(project, is_second=True)
    inner = first(
        x, experts.gate_up, experts.gate_up_bias, gated=experts.gated, activation=experts.activation
    )
    outputs = second(inner, experts.down, experts.down_bias)
    out = torch.empty_like(x) if add_to is None else add_to
    launch(
        _sum_pairs,
        (tokens, ceil_div(hidden, _SUM_BLOCK)),
        *(outputs, *pairs, experts.scales, shared, logits, out),
        WIDTH=hidden,
        COUNT=count,
        ACTIVE=routing.active,
        SHARED_GATED=experts.shared_gated,
        ADD=add_to is not None,
        BLOCK=_SUM_BLOCK,
        num_warps=target().warps(_SUM_BLOCK // 8),
    )
    return out


def _from_cache(
    project: Callable[..., Tensor],
    cache: ExpertCache,
    part: int,
    x: Tensor,
    _: Matrix,
    bias: Tensor | None,
    **options: Any,
) -> Tensor:
    """A pair's row is the same wherever its expert lies, so results do not depend on the cache."""
    out = None
    for matrix, places in cache.borrow(part):
        out = project(x, matrix, bias, places=places, out=out, **options)
    cache.release(part)
    assert out is not None
    return out


@jit()
def _sum_pairs(
    outputs: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    scales: tl.tensor,
    shared: tl.tensor,
    logits: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    ACTIVE: tl.constexpr,
    SHARED_GATED: tl.constexpr,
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
    if shared is not None:
        gate = 1.0
        if SHARED_GATED:
            gate = tl.sigmoid(tl.load(logits + token * (COUNT + 1) + COUNT).to(tl.float32))
        total += tl.load(shared + token * WIDTH + columns, inside, other=0.0) * gate
    for choice in tl.static_range(ACTIVE):
        pair = token * ACTIVE + choice
        values = tl.load(outputs + pair * WIDTH + columns, inside, other=0.0).to(tl.float32)
        if scales is not None:
            values *= tl.load(scales + tl.maximum(tl.load(experts + pair), 0)).to(tl.float32)
        total += tl.where(tl.load(experts + pair) >= 0, values * tl.load(shares + pair), 0.0)
    tl.store(out + token * WIDTH + columns, total, inside)
