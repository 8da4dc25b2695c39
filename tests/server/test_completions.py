import math

import msgspec
import pytest

from inspan.core.protocol.request import TokenLogprobs
from inspan.server.openai.logprobs import LegacyLogprobs, TokenNames, chat_logprobs
from tests.server.support import COMPLETIONS, COUNTING, complete, events
from tests.serving import MODEL

SCRIPTS = ["你好你好你好你好", "Привет, привет, привет,", "😀🎉😀🎉😀🎉", "नमस्ते नमस्ते नमस्ते"]


def test_a_completion_has_text_and_usage(server):
    reply = complete(server, max_tokens=None)
    (choice,) = reply.choices
    assert (reply.object, reply.model) == ("text_completion", MODEL)
    assert choice.text.startswith(" 5, 6, 7,")
    assert (choice.finish_reason, choice.logprobs) == ("length", None)
    assert reply.usage.completion_tokens == 16
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + 16


def test_token_ids_stand_for_their_text(server):
    (by_text,) = complete(server, return_token_ids=True).choices
    (by_ids,) = complete(server, by_text.prompt_token_ids, return_token_ids=True).choices
    assert (by_ids.text, by_ids.token_ids) == (by_text.text, by_text.token_ids)


def test_a_batch_numbers_its_choices_prompt_by_prompt(server):
    prompts = [COUNTING, "a, b, c, d,"]
    alone = [complete(server, prompt, return_token_ids=True) for prompt in prompts]
    first, second = (reply.choices[0] for reply in alone)
    for batch in (prompts, [first.prompt_token_ids, second.prompt_token_ids]):
        reply = complete(server, batch, n=2)
        assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
        assert [choice.text for choice in reply.choices] == [first.text] * 2 + [second.text] * 2
        assert reply.usage.prompt_tokens == sum(each.usage.prompt_tokens for each in alone)
        assert reply.usage.completion_tokens == 32


def test_streamed_text_joins_to_the_whole_in_any_script(server):
    fields = {"max_tokens": 11, "ignore_eos": True}
    wholes = [choice.text for choice in complete(server, SCRIPTS, **fields).choices]
    streamed = [""] * len(SCRIPTS)
    for chunk in complete(server, SCRIPTS, stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == wholes
    assert not any(text.rstrip("\ufffd").isascii() for text in wholes)
    assert not any("\ufffd" in text[:-1] for text in wholes)


def test_logprobs_are_the_same_streamed_and_whole(server):
    (choice,) = complete(server, logprobs=3).choices
    scores = choice.logprobs
    assert "".join(scores.tokens) == choice.text
    assert scores.text_offset == [len("".join(scores.tokens[:i])) for i in range(8)]
    assert [len(top) for top in scores.top_logprobs] == [3] * 8
    assert scores.token_logprobs == pytest.approx([max(t.values()) for t in scores.top_logprobs])

    parts = [chunk.choices[0].logprobs for chunk in complete(server, logprobs=3, stream=True)]
    assert [offset for part in parts for offset in part.text_offset] == scores.text_offset
    streamed = [logprob for part in parts for logprob in part.token_logprobs]
    assert streamed == pytest.approx(scores.token_logprobs, abs=1e-3)


def test_logprobs_can_name_tokens_by_id(server):
    fields = {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
    (choice,) = complete(server, **fields).choices
    assert choice.logprobs.tokens == [f"token_id:{token}" for token in choice.token_ids]
    assert [list(top) for top in choice.logprobs.top_logprobs] == [
        [name] for name in choice.logprobs.tokens
    ]


def test_impossible_tokens_get_a_number_that_json_can_hold():
    names, scores = TokenNames(None, False), [TokenLogprobs(-math.inf, 3, [1], [math.nan])]
    for shaped in (LegacyLogprobs(names, True).of([7], scores), chat_logprobs(names, [7], scores)):
        assert msgspec.json.encode(shaped).count(b"-9999.0") >= 2


def test_a_stream_has_usage_only_when_asked(server):
    def stream(**options):
        body = {"prompt": COUNTING, "max_tokens": 3, "ignore_eos": True, "stream": True}
        return events(server.http.post(COMPLETIONS, json=body | {"stream_options": options}))

    assert all(chunk["choices"] and "usage" not in chunk for chunk in stream())
    *chunks, last = stream(include_usage=True)
    assert not any("usage" in chunk for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 3)
    counted = stream(include_usage=True, continuous_usage_stats=True)
    counts = [chunk["usage"]["completion_tokens"] for chunk in counted]
    assert counts == sorted(counts)
    assert counts[-2:] == [3, 3]


def test_usage_counts_cached_tokens(server):
    prompt = list(range(1000, 1040))
    usages = [complete(server, prompt, max_tokens=1).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 32]


def test_the_default_length_shrinks_to_the_room_left(server):
    reply = complete(server, [100] * 253, max_tokens=None, ignore_eos=True)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (256, "length")
