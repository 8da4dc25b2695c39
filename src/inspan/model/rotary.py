"""The table of rotary angles."""

import math

import torch
from torch import Tensor

from inspan.core.spec import RopeSpec


def rotary_table(rope: RopeSpec, head_size: int, length: int, device: torch.device) -> Tensor:
    """[length, head size]: cosines, then sines. In float32 throughout, as models were trained."""
    if device.type == "meta":  # arithmetic there imports torch's compiler, which takes seconds
        return torch.empty(length, head_size, device=device)
    frequencies = 1.0 / rope.theta ** (torch.arange(0, head_size, 2).float() / head_size)
    stretch = _stretched_share(rope, frequencies)
    frequencies = frequencies / rope.factor * stretch + frequencies * (1 - stretch)
    angles = torch.outer(torch.arange(length, device=device).float(), frequencies.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.amplitude)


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
