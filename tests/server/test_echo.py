import pytest

from tests.server.support import COMPLETIONS, COUNTING, chat, complete, events


def test_an_echoed_text_scores_as_it_did_when_it_was_generated(server):
    made = complete(server, logprobs=2).choices[0]
    reply = complete(server, COUNTING + made.text, echo=True, logprobs=2, max_tokens=0)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == (COUNTING + made.text, "length")
    assert reply.usage.completion_tokens == 0
    scores = choice.logprobs
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    assert scores.token_logprobs[-8:] == pytest.approx(made.logprobs.token_logprobs, abs=2e-3)
    assert list(map(list, scores.top_logprobs[-8:])) == list(map(list, made.logprobs.top_logprobs))


@pytest.mark.parametrize("prompt", ["Purple seven because", [504, 2365, 6354], "a"])
def test_a_stream_joins_to_the_whole(server, prompt):
    body = {"prompt": prompt, "echo": True, "logprobs": 5, "top_k": 1, "max_tokens": 3, "n": 2}
    choices = server.http.post(COMPLETIONS, json=body).json()["choices"]
    chunks = events(server.http.post(COMPLETIONS, json=body | {"stream": True}))
    for whole in choices:
        text, scores = whole["text"], whole["logprobs"]
        own = [
            one for chunk in chunks for one in chunk["choices"] if one["index"] == whole["index"]
        ]
        assert "".join(one["text"] for one in own) == "".join(scores["tokens"]) == text
        for name in ("tokens", "text_offset"):
            assert [value for one in own for value in one["logprobs"][name]] == scores[name]
        assert all(map(text.startswith, scores["tokens"], scores["text_offset"]))


def test_echo_without_logprobs(server):
    choices = complete(server, [COUNTING, "Hi"], echo=True, max_tokens=2).choices
    assert choices[0].text == COUNTING + " 5" and choices[1].text.startswith("Hi")
    assert choices[0].logprobs is None


def test_prompt_logprobs_have_their_own_count(server):
    body = {"prompt": COUNTING, "echo": True, "logprobs": 4, "prompt_logprobs": 0, "max_tokens": 1}
    (choice,) = server.http.post(COMPLETIONS, json=body).json()["choices"]
    first, *rest = choice["prompt_logprobs"]
    assert first is None and all(len(entry) == 1 for entry in rest)
    chosen = [one for entry in rest for one in entry.values()]
    assert [one["logprob"] for one in chosen] == choice["logprobs"]["token_logprobs"][1:-1]
    assert "".join(one["decoded_token"] for one in chosen) == COUNTING[1:]


def test_render_gives_the_tokens_that_would_run(server):
    body = {"prompt": [COUNTING, "Hi"], "max_tokens": 1, "guided_regex": "a"}
    rendered = server.http.post(f"{COMPLETIONS}/render", json=body).json()
    ran = server.http.post(COMPLETIONS, json=body | {"return_token_ids": True}).json()["choices"]
    assert [one["token_ids"] for one in rendered] == [one["prompt_token_ids"] for one in ran]
    assert rendered[0]["sampling_params"]["structured_outputs"]["regex"] == "a"


def test_a_chats_prompt_is_scored_as_its_tokens_are(server):
    whole = chat(server, max_tokens=1, prompt_logprobs=2, return_token_ids=True)
    expected = complete(server, whole.prompt_token_ids, max_tokens=1, prompt_logprobs=2)
    first, *rest = chat(server, max_tokens=2, prompt_logprobs=2, stream=True)
    assert not any(hasattr(chunk, "prompt_logprobs") for chunk in rest)
    for scores in (whole.prompt_logprobs, first.prompt_logprobs):
        assert scores[0] is None
        for own, other in zip(scores[1:], expected.choices[0].prompt_logprobs[1:], strict=True):
            assert {token: one["logprob"] for token, one in own.items()} == pytest.approx(
                {token: one["logprob"] for token, one in other.items()}, abs=1e-3
            )
