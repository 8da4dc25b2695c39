"""A real model that copies its prompt, so that lookups hold and a step gives several tokens."""

from collections import Counter

import pytest

from tests.server.support import complete, read_metrics

VERSE = "The quick brown fox jumps over the lazy dog and runs far into the dark green forest.\n"
PROMPT = VERSE * 3


def test_the_metrics_and_the_status_count_what_the_steps_gave(server):
    before = read_metrics(server.http)
    assert complete(server, PROMPT, max_tokens=38).choices[0].text == VERSE * 2
    grown = Counter(read_metrics(server.http)) - Counter(before)

    def drafts(name, label=""):
        return grown[f"vllm:spec_decode_num_{name}_total{label}"]

    steps = grown["vllm:inter_token_latency_seconds_count"]
    assert grown["vllm:generation_tokens_total"] == 38
    assert 0 <= 1 + steps + drafts("accepted_tokens") - 38 <= 7  # the last may pass the limit
    assert 0 < drafts("drafts") <= steps < 30
    by_position = [drafts("accepted_tokens_per_pos", f"{{{at}}}") for at in range(7)]
    assert by_position == sorted(by_position, reverse=True)
    assert sum(by_position) == drafts("accepted_tokens") <= drafts("draft_tokens")
    assert server.http.get("/status").json()["tokens_a_step"] > 1


@pytest.mark.parametrize("stop", [" lazy", " dog", " and", " runs"])
def test_tokens_after_a_stop_string_neither_show_nor_count(server, stop):
    fields = {"stop": stop, "max_tokens": 30, "logprobs": 1, "stream": True}
    chunks = list(complete(server, PROMPT, **fields, stream_options={"include_usage": True}))
    choices = [chunk.choices[0] for chunk in chunks[:-1]]
    text = VERSE[: VERSE.index(stop)]
    assert "".join(choice.text for choice in choices) == text
    pieces = [piece for choice in choices for piece in choice.logprobs.tokens]
    assert "".join(pieces) == text + stop
    assert len(choices) < len(pieces) == chunks[-1].usage.completion_tokens


def test_an_echo_places_each_token_of_a_step(server):
    (choice,) = complete(server, PROMPT, max_tokens=19, echo=True, logprobs=0).choices
    assert choice.text == "".join(choice.logprobs.tokens) == VERSE * 4
    for piece, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert choice.text.startswith(piece, offset)
