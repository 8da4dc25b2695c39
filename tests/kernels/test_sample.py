import math

import pytest
import torch

from inspan.core.protocol.request import Sampling
from inspan.core.protocol.step import NAN_TOKEN
from inspan.kernels.sampling import sample
from tests.kernels.draws import (
    GREEDY,
    ONLY_THE_TOP,
    RANDOM,
    Setting,
    assert_parts_agree_with_the_whole,
    draw,
)
from tests.kernels.support import DEVICE, KERNEL_MARKS, gpu_only, normal, runs_kernel

both = pytest.mark.parametrize(
    "pick",
    [
        pytest.param(sample.reference, id="reference"),
        pytest.param(sample.sample, id="kernel", marks=KERNEL_MARKS),
    ],
)


@runs_kernel
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "vocab, repeats", [(50, 4), (9001, 1), gpu_only(128256, 16), gpu_only(151936, 4)]
)
def test_kernel_picks_what_the_reference_picks(vocab, repeats, tied):
    settings = [GREEDY, *RANDOM] * repeats
    logits = normal(len(settings), vocab, scale=3)
    if tied:  # as those of a 16-bit model often are
        logits = logits.mul(2).round().div(2).half()
    assert draw(sample.sample, logits, settings) == draw(sample.reference, logits, settings)


@both
def test_settings_that_leave_only_the_top_token(pick):
    logits = normal(9001, scale=3)
    assert draw(pick, logits, ONLY_THE_TOP) == [int(logits.argmax())] * len(ONLY_THE_TOP)


@both
def test_parts_of_a_vocabulary_give_the_token_of_the_whole(pick):
    assert_parts_agree_with_the_whole(pick, normal(96))


@both
def test_a_top_k_beyond_a_ranks_part_keeps_all_of_it(pick):
    """A drafter guesses from each rank's part, with the request's settings for the whole."""
    logits, slots = normal(1, 16), torch.zeros(1, dtype=torch.int32, device=DEVICE)

    def token(top_k):
        words = sample.setting_words(Sampling(temperature=9.0, top_k=top_k), vocab_size=32)
        draws = sample.Draws(slots, slots, torch.tensor(words, device=DEVICE)[None])
        return pick(logits, draws).tokens.item()

    assert token(20) == token(0)


@both
def test_greedy_takes_the_first_of_equal_logits(pick):
    logits = normal(9001)
    logits[[2100, 2101, 8999]] = 9
    assert draw(pick, logits, [GREEDY]) == [2100]


@both
@pytest.mark.parametrize("banned", [-math.inf, -1e30])
def test_banned_tokens_are_never_picked(pick, banned):
    logits = torch.full((9001,), banned, device=DEVICE)
    logits[[4500, 9000]] = 1  # fewer than most top-k settings, and whole blocks have none
    assert set(draw(pick, logits, RANDOM)) == {4500, 9000}


@both
@pytest.mark.parametrize("setting", [GREEDY, RANDOM[-1]], ids=["greedy", "random"])
def test_logits_that_are_not_numbers_fail_only_their_row(pick, setting):
    logits = normal(4, 9001)
    logits[0, 8000], logits[1, 3], logits[2], logits[3, 77] = math.nan, math.inf, -math.inf, 50
    assert draw(pick, logits, [setting] * 4) == [NAN_TOKEN, NAN_TOKEN, NAN_TOKEN, 77]


def transformers_probabilities(logits, setting):
    transformers = pytest.importorskip("transformers")
    warpers = [
        transformers.TemperatureLogitsWarper(setting.temperature),
        transformers.MinPLogitsWarper(setting.min_p),
        transformers.TopKLogitsWarper(setting.top_k or len(logits)),
        transformers.TopPLogitsWarper(setting.top_p),
    ]
    scores = logits[None].cpu().double()
    for warp in warpers:
        scores = warp(None, scores)
    return scores[0].softmax(0)


@pytest.mark.parametrize("setting", RANDOM, ids=str)
def test_reference_keeps_the_tokens_that_transformers_keeps(setting):
    for logits in normal(10, 500, scale=3):
        expected = transformers_probabilities(logits, setting).nonzero().flatten()
        assert sample._filtered(logits, *setting).tolist() == expected.tolist()


@pytest.mark.parametrize("setting", [Setting(0.7), Setting(2.0, top_k=8, top_p=0.8)], ids=str)
def test_reference_draws_each_token_as_often_as_it_should(setting):
    logits, draws = torch.linspace(-1, 1, 12, device=DEVICE), 2000
    expected = transformers_probabilities(logits, setting) * draws
    counts = torch.tensor(draw(sample.reference, logits, [setting] * draws)).bincount(minlength=12)
    kept = expected > 0
    assert counts[~kept].sum() == 0
    chi_square = ((counts - expected)[kept].square() / expected[kept]).sum()
    assert torch.special.gammaincc((kept.sum().double() - 1) / 2, chi_square / 2) > 0.001
