from types import SimpleNamespace

import pytest

from inspan.core.limits import Limits
from inspan.front.requests.prompts import PromptTooLong, encode_prompt

CONTEXT = 1 << 18


def encoded(text, sizes):
    """With a token for each word. `sizes` gets the length of each text that is tokenised."""

    def encode(piece, add_special_tokens):
        sizes.append(len(piece))
        return piece.split()

    model = SimpleNamespace(require_tokenizer=lambda _: SimpleNamespace(encode=encode))
    return encode_prompt(model, text, [], True, CONTEXT, Limits()).tokens


def test_a_prompt_far_past_the_context_is_never_tokenised_whole():
    sizes = []
    with pytest.raises(PromptTooLong, match="has over 327,680"):
        encoded("word " * 838_000, sizes)
    assert max(sizes) < 100_000 and sum(sizes) < 2_000_000


def test_a_prompt_of_long_tokens_that_just_fits_is_not_changed_by_the_counting():
    assert encoded("Tromsø-Oslo " * (CONTEXT - 1), []) == ["Tromsø-Oslo"] * (CONTEXT - 1)
