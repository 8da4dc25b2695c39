"""RMS norms over all of a token's queries and over its keys, though ranks split the heads."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels.toolchain import await_inputs, jit, launch, padded, target, tl

OverRanks = Callable[[Tensor], Tensor]  # the sum of every rank's


class JointNorm(NamedTuple):
    gains: Tensor  # of this rank's queries, then of its keys
    queries: int  # how many of those are the queries'
    query_share: float  # what each of this rank's squares counts for in the mean
    key_share: float
    eps: float


def reference(qkv: Tensor, norm: JointNorm, over_ranks: OverRanks | None) -> None:
    """In place. Each row has queries, keys and then values, which stay as they are."""
    sizes = [norm.queries, len(norm.gains) - norm.queries]
    parts = qkv[:, : len(norm.gains)].split(sizes, 1)
    queries, keys = (part.float().square().sum(1) for part in parts)
    means = torch.stack([queries * norm.query_share, keys * norm.key_share], 1)
    scales = torch.rsqrt((over_ranks(means) if over_ranks else means) + norm.eps)
    for part, scale, gains in zip(parts, scales.split(1, 1), norm.gains.split(sizes), strict=True):
        part.copy_(part * scale * gains)


def joint_norm(qkv: Tensor, norm: JointNorm, over_ranks: OverRanks | None) -> None:
    if not norm.queries:
        return reference(qkv, norm, over_ranks)
    block = padded(norm.queries)
    run = partial(
        launch,
        _joint_norm,
        (len(qkv), 2),
        *(qkv, norm.gains, norm.query_share, norm.key_share, norm.eps),
        STRIDE=qkv.stride(0),
        QUERIES=norm.queries,
        KEYS=len(norm.gains) - norm.queries,
        BLOCK=block,
        num_warps=target().warps(min(block // 8, 512)),
    )
    means = None
    if over_ranks:
        means = qkv.new_empty(len(qkv), 2, dtype=torch.float32)
        run(means, MEASURES=True)
        means = over_ranks(means)
    run(means, MEASURES=False)
    return None


@jit()
def _joint_norm(
    qkv: tl.tensor,
    gains: tl.tensor,
    query_share: tl.tensor,
    key_share: tl.tensor,
    eps: tl.tensor,
    means: tl.tensor,
    MEASURES: tl.constexpr,
    STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With `means`, one launch MEASURES them and the next applies them."""
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = part * QUERIES + tl.arange(0, BLOCK)
    inside = columns < QUERIES + part * KEYS
    await_inputs(OVERLAP)
    values = tl.load(qkv + token * STRIDE + columns, inside, other=0.0).to(tl.float32)
    if means is None or MEASURES:
        mean = tl.sum(values * values) * tl.where(part == 0, query_share, key_share)
    else:
        mean = tl.load(means + token * 2 + part)
    if MEASURES:
        tl.store(means + token * 2 + part, mean)
    else:
        gain = tl.load(gains + columns, inside).to(tl.float32)
        tl.store(qkv + token * STRIDE + columns, values * tl.rsqrt(mean + eps) * gain, inside)
