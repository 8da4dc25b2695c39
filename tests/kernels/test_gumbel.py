from __future__ import annotations

import pytest
import torch

from inspan.kernels.sampling import gumbel
from inspan.kernels.sampling.gumbel import gumbel_noise, noise_key
from inspan.kernels.toolchain import jit, tl
from tests.kernels.support import DEVICE, assert_close, ints, runs_kernel

TOKENS = 1 << 17


@jit()
def _write_noise(seed, position, out, BLOCK: tl.constexpr):
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tokens, gumbel_noise(noise_key(seed, position), tokens))


def key_for(seed, position):
    return gumbel.key_reference(ints(gumbel.seed_words(seed)), position)


def noise_for(seed, position):
    return gumbel.reference(key_for(seed, position), torch.arange(TOKENS, device=DEVICE))


@runs_kernel
@pytest.mark.parametrize("seed", [0, 1, 2, 2**64 - 1])
def test_kernel_matches_reference(seed):
    noise = torch.empty(TOKENS, device=DEVICE)
    _write_noise[(TOKENS // 4096,)](ints(gumbel.seed_words(seed)), 5, noise, 4096)
    assert_close(noise, noise_for(seed, 5))


def test_noise_has_the_gumbel_distribution():
    quantiles = torch.exp(-torch.exp(-noise_for(0, 0).double())).sort().values.cpu()
    distance = (quantiles - torch.linspace(0, 1, TOKENS)).abs().max()
    assert distance < 1.95 / TOKENS**0.5  # Kolmogorov's test at p = 0.001


def test_neighbouring_seeds_positions_and_tokens_are_uncorrelated():
    draws = [noise_for(seed, position) for seed in (0, 1, 2**32) for position in (0, 1)]
    correlations = torch.stack([*draws, draws[0].roll(1)]).corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 4.5 / TOKENS**0.5


def test_a_seed_keeps_its_noise_from_release_to_release():
    assert key_for(3, 9).tolist() == [-928250379, -1096210867]
