"""What attention looks up by position: rotary angles, and the scale of queries."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from inspan.core.spec import AttentionSpec, QueryScale, RopeSpec


class PositionTables(NamedTuple):
    angles: Tensor
    query_scales: Tensor | None


def position_tables(spec: AttentionSpec, length: int, device: torch.device) -> PositionTables:
    return PositionTables(
        rotary_table(spec.rope, spec.head_size, length, device),
        _query_scales(spec.query_scale, length).to(device) if spec.query_scale else None,
    )


def rotary_table(
    rope: RopeSpec | None, head_size: int, length: int, device: torch.device
) -> Tensor:
    """[length, head size]: cosines, then sines. In float32 throughout, as models were trained."""
    if device.type == "meta":  # arithmetic there imports torch's compiler, which takes seconds
        return torch.empty(length, head_size, device=device)
    if rope is None:  # every angle is zero
        return (
            torch.tensor([1.0, 0.0]).repeat_interleave(head_size // 2).repeat(length, 1).to(device)
        )
    frequencies = 1.0 / rope.theta ** (torch.arange(0, head_size, 2).float() / head_size)
    stretch = _stretched_share(rope, frequencies)
    frequencies = frequencies / rope.factor * stretch + frequencies * (1 - stretch)
    angles = torch.outer(torch.arange(length, device=device).float(), frequencies.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.amplitude)


def _query_scales(scale: QueryScale, length: int) -> Tensor:
    return scale.factor * (1 + scale.growth * (torch.arange(length) // scale.period).log1p())


def _stretched_share(rope: RopeSpec, frequencies: Tensor) -> Tensor:
    """For each frequency, from 0 (left alone) to 1 (slowed by the whole factor)."""
    if rope.scaling == "llama3":
        turns = rope.original_length * frequencies / (2 * math.pi)
        return ((rope.fast_turns - turns) / (rope.fast_turns - rope.slow_turns)).clamp(0, 1)
    if rope.scaling == "yarn":
        pairs = len(frequencies)
        low, high = (
            pairs * math.log(rope.original_length / (2 * math.pi * turns), rope.theta)
            for turns in (rope.fast_turns, rope.slow_turns)
        )
        if rope.round_ramp:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        return ((torch.arange(pairs) - low) / max(high - low, 1e-3)).clamp(0, 1)
    return torch.full_like(frequencies, float(rope.scaling == "linear"))
