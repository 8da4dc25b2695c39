"""Each sampling field has its visible effect."""

import openai
import pytest

from tests.server.support import chat, complete

END_OF_TURN = 2
STORY = "Once upon a time"


def tokens(server, *prompt, **fields):
    return complete(server, *prompt, return_token_ids=True, **fields).choices[0].token_ids


def test_a_seed_repeats_and_choices_differ(server):
    def texts(seed):
        return [c.text for c in complete(server, STORY, temperature=1.5, seed=seed, n=3).choices]

    first = texts(7)
    assert texts(7) == first
    assert len({*first, *texts(1000), *texts(None)}) == 9


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 1e-6}, {"top_p": 0}, {"min_p": 1.0}])
def test_the_tightest_cut_leaves_the_likeliest_token(server, cut):
    assert tokens(server, STORY, temperature=2, **cut) == tokens(server, STORY)


def test_no_part_of_a_stop_string_is_sent(server):
    fields = {"stop": ["never", ", 7, 8"], "max_tokens": 40}
    (choice,) = complete(server, **fields).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" 5, 6", "stop", ", 7, 8")
    chunks = [chunk.choices[0] for chunk in complete(server, stream=True, **fields)]
    assert ("".join(c.text for c in chunks), chunks[-1].finish_reason) == (" 5, 6", "stop")


def test_a_stop_string_can_be_kept(server):
    assert complete(server, stop="6", include_stop_str_in_output=True).choices[0].text == " 5, 6"


def test_text_held_for_a_stop_string_is_released_at_the_end(server):
    chunks = complete(server, stop=" 5, 6, 7", max_tokens=5, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 5, 6"


def test_stop_token_ids(server):
    comma = tokens(server)[2]
    (choice,) = complete(server, stop_token_ids=[comma]).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" 5", "stop", comma)


def test_min_tokens_and_ignore_eos_put_off_the_end(server):
    eager = {"logit_bias": {END_OF_TURN: 100}}
    assert tokens(server, **eager) == [END_OF_TURN]
    assert tokens(server, min_tokens=4, **eager).index(END_OF_TURN) == 4
    assert tokens(server, ignore_eos=True, **eager) == [END_OF_TURN] * 8


def test_special_tokens_can_be_shown(server):
    fields = {"logit_bias": {END_OF_TURN: 100}, "ignore_eos": True, "max_tokens": 1}
    assert complete(server, **fields).choices[0].text == ""
    assert complete(server, skip_special_tokens=False, **fields).choices[0].text == "<|im_end|>"


def test_logit_bias_bans_a_token(server):
    (likeliest,) = tokens(server, max_tokens=1)
    assert likeliest not in tokens(server, logit_bias={likeliest: -100})


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({}, [500] * 5),
        ({"presence_penalty": 2}, [500, 501, 500, 500, 500]),
        ({"frequency_penalty": 2}, [500, 501, 500, 501, 500]),
    ],
)
def test_presence_is_penalised_once_and_frequency_each_time(tiny_server, penalty, expected):
    bias = {500: 50, 501: 49}  # the random network's own logits are far closer than these
    assert tokens(tiny_server, model="tiny", max_tokens=5, logit_bias=bias, **penalty) == expected


def test_the_repetition_penalty_counts_the_prompt(server):
    (plain,) = complete(server, max_tokens=3, return_token_ids=True).choices
    in_prompt = set(plain.prompt_token_ids)
    assert in_prompt & set(plain.token_ids)
    assert not in_prompt & set(tokens(server, max_tokens=3, repetition_penalty=100))


def test_defaults_come_from_generation_config(tiny_server):
    fields = {"model": "tiny", "temperature": None, "n": 3, "ignore_eos": True, "max_tokens": None}

    def outputs(**more):
        choices = chat(tiny_server, return_token_ids=True, **fields, **more).choices
        return {tuple(choice.token_ids) for choice in choices}

    (only,) = outputs()  # top_k is 1
    assert len(only) == 5  # max_new_tokens
    assert len(outputs(top_k=-1)) == 3


def test_allowed_token_ids_leave_the_likeliest_of_them(server):
    first = complete(server, STORY, max_tokens=1, logprobs=5, return_tokens_as_token_ids=True)
    (top,) = first.choices[0].logprobs.top_logprobs
    ranked = [
        int(name.removeprefix("token_id:")) for name in sorted(top, key=top.get, reverse=True)
    ]
    allowed = tokens(server, STORY, allowed_token_ids=[ranked[4], ranked[2]])
    assert allowed[0] == ranked[2] and set(allowed) <= {ranked[2], ranked[4]}


@pytest.mark.parametrize("other", [{"min_tokens": 1}, {"guided_regex": "a"}])
def test_allowed_token_ids_that_could_leave_no_token_are_refused(server, other):
    with pytest.raises(openai.BadRequestError, match="allowed_token_ids"):
        complete(server, allowed_token_ids=[END_OF_TURN], **other)


def test_min_tokens_with_every_token_a_stop_token_is_refused(server):
    with pytest.raises(openai.BadRequestError, match="`stop_token_ids` has every token"):
        complete(server, min_tokens=1, stop_token_ids=list(range(49152)))
    assert tokens(server, min_tokens=2, stop_token_ids=list(range(1, 49152)))[:2] == [0, 0]


def test_bad_words(server):
    asked = {"model": "", "prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 5}
    reply = server.client.completions.create(**asked, extra_body={"bad_words": ["5, 6"]})
    assert reply.choices[0].text.startswith(" 5") and "5, 6" not in reply.choices[0].text
    for words in (["a"] * 1025, ["1" * 65], [""]):
        refusal = server.http.post("/v1/completions", json=asked | {"bad_words": words})
        assert refusal.status_code == 400 and refusal.json()["error"]["param"] == "bad_words"
