"""A block's output goes to each stream by its share, fused with the norms that come after."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels import norm as rms
from inspan.kernels.norm import Norm, gain_of
from inspan.kernels.toolchain import await_inputs, jit, launch, padded, target, tl


class Output(NamedTuple):
    """`total + pending`, as a `Residual` has it. A stream's share is 2 × sigmoid(its logit)."""

    total: Tensor
    pending: Tensor | None
    logits: Tensor  # [tokens, parts, streams] in float32, with the parts yet to be added up


def reference(
    streams: Tensor, output: Output | None, norm: Norm | None, sharing: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Add to [tokens, streams, hidden] in place. Returns their norms, and the next logits.

    Each stream has its own norm, and its own run of the gain. The norms are divided by the number
    of streams, and are flat: [tokens, streams × hidden]. The logits are their product with
    `sharing`. Without a `norm` the streams are returned, flat too.
    """
    _, count, hidden = streams.shape
    if output is not None:
        total, pending, logits = output
        if pending is not None:
            total = total + (pending.sum(0) if pending.ndim == 3 else pending)
        streams += total[:, None] * (2 * logits.sum(1).sigmoid())[..., None]
    if norm is None:
        return streams.flatten(1), None
    norm = norm._replace(weight=norm.weight.view(count, hidden))
    normed = rms.reference(streams.float(), None, norm).flatten(1) / count
    made = None if sharing is None else (normed @ sharing.float().T)[:, None]
    return normed.to(streams.dtype), made


def add_to_streams(
    streams: Tensor, output: Output | None, norm: Norm | None, sharing: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    tokens, count, hidden = streams.shape
    assert streams.is_contiguous()
    normed = streams.new_empty(tokens, count * hidden) if norm else None
    logits = None
    if sharing is not None:
        logits = streams.new_empty(tokens, count, count, dtype=torch.float32)
    pending = output.pending if output else None
    launch(
        _add_to_streams,
        (tokens, count),
        *(streams, *(output or (None, None, None)), sharing, normed, logits),
        *(norm[:3] if norm else (None, 0.0, False)),
        PARTS=len(pending) if pending is not None and pending.ndim == 3 else 1,
        COUNT=count,
        HIDDEN=hidden,
        TILE_COUNT=padded(count),
        BLOCK=padded(hidden),
        num_warps=target().warps(min(padded(hidden) // 8, 512)),
    )
    return streams.flatten(1) if normed is None else normed, logits


@jit()
def _add_to_streams(
    streams: tl.tensor,
    total: tl.tensor,
    pending: tl.tensor,
    old_logits: tl.tensor,
    sharing: tl.tensor,
    out: tl.tensor,
    logits: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    PLUS_ONE: tl.constexpr,
    PARTS: tl.constexpr,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    TILE_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes one stream of one token, and makes that stream's part of every logit."""
    token, stream = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns, each = tl.arange(0, BLOCK), tl.arange(0, TILE_COUNT)
    inside, own = columns < HIDDEN, (token * COUNT + stream) * HIDDEN + columns
    if gains is not None:
        gain = gain_of(tl.load(gains + stream * HIDDEN + columns, inside, other=0.0), PLUS_ONE)
    if sharing is not None:
        rows = sharing + (each[:, None] * COUNT + stream) * HIDDEN + columns[None, :]
        weights = tl.load(rows, (each < COUNT)[:, None] & inside[None, :], other=0.0)
    await_inputs(OVERLAP)

    values = tl.load(streams + own, inside, other=0.0)
    if total is not None:
        added = tl.load(total + token * HIDDEN + columns, inside, other=0.0).to(tl.float32)
        if pending is not None:
            for part in tl.static_range(PARTS):
                first = (part * tl.num_programs(0) + token) * HIDDEN
                added += tl.load(pending + first + columns, inside, other=0.0).to(tl.float32)
        parts = tl.load(old_logits + (token * COUNT + each) * COUNT + stream, each < COUNT, other=0)
        values = (values.to(tl.float32) + added * (2 * tl.sigmoid(tl.sum(parts)))).to(values.dtype)
        tl.debug_barrier()  # a narrow stream is loaded by several threads
        tl.store(streams + own, values, inside)
    if gains is not None:
        wide = values.to(tl.float32)
        normed = wide * (tl.rsqrt(tl.sum(wide * wide) / HIDDEN + eps) / COUNT) * gain
        tl.store(out + own, normed, inside)
        if sharing is not None:
            sums = tl.sum(weights.to(tl.float32) * normed[None, :], 1)
            tl.store(logits + (token * COUNT + stream) * COUNT + each, sums, each < COUNT)
