"""A causal convolution of each channel whose taps lie some tokens apart, and nothing after it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels.step import Step
from inspan.kernels.toolchain import ceil_div, jit, launch, padded, tl

_MOST_CHANNELS = 1024  # of a program


class Dilated(NamedTuple):
    filters: Tensor  # [taps, channels] in float32, with the newest token's last
    dilation: int

    @property
    def reach(self) -> int:
        return (len(self.filters) - 1) * self.dilation

    def ring_shape(self, drafts: int) -> tuple[int, int]:
        """Position p lies in row p % its length, which leaves room to take drafts back."""
        return max(self.reach + drafts, 1), self.filters.shape[1]


def reference(inputs: Tensor, weights: Dilated, rings: Tensor, cells: Tensor, step: Step) -> Tensor:
    """[tokens, channels] in and out, with zeros before a sequence. Each row's ring moves on.

    `rings` has one for each cell, and `cells` is [slots, 1].
    """
    out, reach = torch.zeros_like(inputs), weights.reach
    for first, count, slot, start in step.rows.tolist():
        if not count:
            continue
        ring, own = rings[int(cells[slot])], inputs[first : first + count]
        positions = torch.arange(start - reach, start + count, device=inputs.device)
        seen = torch.cat([ring[positions[:reach] % len(ring)], own]).float()
        seen.masked_fill_(positions[:, None] < 0, 0)
        windows = seen.unfold(0, reach + 1, 1)[..., :: weights.dilation]
        out[first : first + count] = (windows * weights.filters.T).sum(2)
        kept = min(count, len(ring))
        ring[positions[-kept:] % len(ring)] = own[-kept:]
    return out


def convolve_dilated(
    inputs: Tensor, weights: Dilated, rings: Tensor, cells: Tensor, step: Step
) -> Tensor:
    tokens, channels = inputs.shape
    out, block = torch.empty_like(inputs), min(padded(channels), _MOST_CHANNELS)
    grid = tokens, ceil_div(channels, block)
    shared = inputs, rings, cells, step.slots, step.positions
    shape = {"CHANNELS": channels, "RING": rings.shape[1], "BLOCK": block}
    taps = {"TAPS": len(weights.filters), "DILATION": weights.dilation}
    launch(_convolve_dilated, grid, *shared, weights.filters, out, **taps, **shape)
    launch(_remember, grid, *shared, tokens, **shape)
    return out


@jit()
def _convolve_dilated(
    inputs: tl.tensor,
    rings: tl.tensor,
    cells: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    filters: tl.tensor,
    out: tl.tensor,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    RING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, position = tl.load(slots + token), tl.load(positions + token)
    inside = (channels < CHANNELS) & (slot >= 0)
    ring = rings + tl.load(cells + tl.maximum(slot, 0)).to(tl.int64) * RING * CHANNELS + channels
    total = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(TAPS):
        back = (TAPS - 1 - tap) * DILATION
        in_step = tl.load(slots + token - back, token >= back, other=-1) == slot
        new = tl.load(inputs + (token - back) * CHANNELS + channels, inside & in_step, other=0.0)
        in_ring = inside & ~in_step & (position >= back)
        old = tl.load(ring + tl.maximum(position - back, 0) % RING * CHANNELS, in_ring, other=0.0)
        weight = tl.load(filters + tap * CHANNELS + channels, inside, other=0.0)
        total += (new.to(tl.float32) + old.to(tl.float32)) * weight
    tl.store(out + token * CHANNELS + channels, total, channels < CHANNELS)


@jit("count")
def _remember(
    inputs: tl.tensor,
    rings: tl.tensor,
    cells: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    CHANNELS: tl.constexpr,
    RING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, inside = tl.load(slots + token), channels < CHANNELS
    if (slot >= 0) & (tl.load(slots + token + RING, token + RING < count, other=-1) != slot):
        row = tl.load(cells + slot).to(tl.int64) * RING + tl.load(positions + token) % RING
        own = tl.load(inputs + token * CHANNELS + channels, inside)
        tl.store(rings + row * CHANNELS + channels, own, inside)
