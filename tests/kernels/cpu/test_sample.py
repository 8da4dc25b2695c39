import math

import pytest
import torch

from inspan.core.protocol.step import NAN_TOKEN
from inspan.kernels.sampling import sample
from tests.kernels.cpu.support import fenced
from tests.kernels.draws import (
    GREEDY,
    ONLY_THE_TOP,
    RANDOM,
    Setting,
    assert_parts_agree_with_the_whole,
    draw,
)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("vocab, repeats", [(50, 30), (9001, 8), (49152, 2)])
def test_a_seed_gives_the_tokens_of_the_reference(kernels, vocab, repeats, tied):
    settings = [GREEDY, *RANDOM] * repeats
    logits = fenced(len(settings), vocab, scale=3)
    if tied:
        logits = logits.mul(2).round().div(2)
    assert draw(kernels.sample, logits, settings) == draw(sample.reference, logits, settings)


def test_settings_that_leave_only_the_top_token(kernels):
    logits = fenced(9001, scale=3)
    assert set(draw(kernels.sample, logits, ONLY_THE_TOP)) == {int(logits.argmax())}


def test_parts_of_a_vocabulary_give_the_token_of_the_whole(kernels):
    assert_parts_agree_with_the_whole(kernels.sample, fenced(96))


def test_greedy_takes_the_first_of_equal_logits(kernels):
    logits = fenced(9001)
    logits[[2100, 2101, 8999]] = 9
    assert draw(kernels.sample, logits, [GREEDY]) == [2100]


@pytest.mark.parametrize("banned", [-math.inf, -1e30])
def test_banned_tokens_are_never_picked(kernels, banned):
    logits = torch.full((9001,), banned)
    logits[[4500, 9000]] = 1  # fewer than most top-k settings
    assert set(draw(kernels.sample, logits, RANDOM)) == {4500, 9000}


def test_a_vast_temperature_still_picks_an_allowed_token(kernels):
    logits = torch.tensor([-math.inf, 0, -math.inf, 1, -math.inf])
    settings = [Setting(3e38), Setting(3e38, top_p=0.9)] * 50
    assert set(draw(kernels.sample, logits, settings)) == {1, 3}


@pytest.mark.parametrize("setting", [GREEDY, RANDOM[-1]], ids=["greedy", "random"])
def test_logits_that_are_not_numbers_fail_only_their_row(kernels, setting):
    logits = fenced(4, 9001)
    logits[0, 9000], logits[1, 3], logits[2], logits[3, 77] = math.nan, math.inf, -math.inf, 50
    assert draw(kernels.sample, logits, [setting] * 4) == [NAN_TOKEN, NAN_TOKEN, NAN_TOKEN, 77]
