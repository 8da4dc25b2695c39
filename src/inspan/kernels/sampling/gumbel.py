"""Gumbel noise as a pure function of a 64-bit key and a token id, the same on every device."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inspan.kernels.toolchain import jit, tl


def seed_words(seed: int) -> NDArray[np.int32]:
    """A seed as kernels read it: mixed once, so that near seeds and positions do not meet."""
    return _split_mix(np.array([seed], np.uint64)).view(np.int32)


def key_reference(words: Tensor, position: int) -> Tensor:
    """The halves of SplitMix64 over seed and position, so that a recompute draws the same."""
    state = np.array(words.tolist(), np.int32).view(np.uint64) + np.uint64(position)
    return words.new_tensor(_split_mix(state).view(np.int32))


def _split_mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def reference(key: Tensor, tokens: Tensor) -> Tensor:
    def shifted(bits: Tensor, by: int) -> Tensor:  # torch's int32 shift would copy the sign
        return (bits >> by) & ((1 << (32 - by)) - 1)

    bits = tokens.int()
    for half in key:
        bits = bits ^ half
        bits = (bits ^ shifted(bits, 16)) * 0x21F0AAAD
        bits = (bits ^ shifted(bits, 15)) * 0x735A2D97
        bits = bits ^ shifted(bits, 15)
    uniform = ((shifted(bits, 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


@jit()
def noise_key(words: tl.tensor, position: tl.tensor) -> tl.tensor:
    low = tl.load(words).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = tl.load(words + 1).to(tl.uint32, bitcast=True).to(tl.uint64)
    state = ((high << 32) | low) + position.to(tl.uint64) + 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


@jit()
def gumbel_noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = tokens.to(tl.uint32)
    for half in tl.static_range(2):
        bits ^= (key >> (32 * half)).to(tl.uint32)
        bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
        bits = (bits ^ (bits >> 15)) * 0x735A2D97
        bits ^= bits >> 15
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # Draws near zero are the ones that win, and there 1 - u would lose their digits.
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3 + uniform * 0.25)))
    return -tl.log(tl.where(uniform < 0.03, series, -tl.log(1 - uniform)))
