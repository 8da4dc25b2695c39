"""What attention looks up by position: rotary angles, and the scale of queries."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from inspan.core.model.spec import AttentionSpec, QueryScale, RopeSpec


class PositionTables(NamedTuple):
    angles: Tensor
    query_scales: Tensor | None
    axes: Tensor | None


def position_tables(spec: AttentionSpec, length: int, device: torch.device) -> PositionTables:
    rope = spec.rope
    width = int(spec.head_size * rope.share) if rope else spec.head_size
    return PositionTables(
        rotary_table(rope, width, length, device),
        _query_scales(spec.query_scale, length).to(device) if spec.query_scale else None,
        _axes(rope.axis_pairs, width // 2).to(device) if rope and rope.axis_pairs else None,
    )


def rotary_table(rope: RopeSpec | None, width: int, length: int, device: torch.device) -> Tensor:
    """[length, width]: cosines, then sines. In float32 throughout, as models were trained."""
    if device.type == "meta":  # arithmetic there imports torch's compiler, which takes seconds
        return torch.empty(length, width, device=device)
    if rope is None:  # every angle is zero
        return torch.tensor([1.0, 0.0]).repeat_interleave(width // 2).repeat(length, 1).to(device)
    frequencies = 1.0 / rope.theta ** (torch.arange(0, width, 2).float() / width)
    stretch = _stretched_share(rope, frequencies)
    frequencies = frequencies / rope.factor * stretch + frequencies * (1 - stretch)
    frequencies[int(rope.moving * width // 2) :] = 0
    angles = torch.outer(torch.arange(length, device=device).float(), frequencies.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.amplitude)


def _axes(counts: tuple[int, ...], pairs: int) -> Tensor:
    """Pairs take the axes in turn. Once an axis has its count, its turns go to the first."""
    turns = (divmod(pair, len(counts)) for pair in range(pairs))
    return torch.tensor([axis * (taken < counts[axis]) for taken, axis in turns], dtype=torch.int32)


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
