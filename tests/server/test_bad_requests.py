import asyncio
from types import SimpleNamespace

import openai
import pytest
from starlette.exceptions import HTTPException
from starlette.requests import Request

from inspan.server.app import _no_such_route
from inspan.server.errors import HttpError, RefusalLog
from inspan.server.openai.chat_body import ChatBody
from inspan.server.openai.completions import CompletionBody
from tests.server.support import CHAT, COMPLETIONS, COUNTING, USER, chat, complete, error_of

GOOD = {COMPLETIONS: {"prompt": COUNTING}, CHAT: {"messages": [USER]}}
BAD_ANYWHERE = [
    ("model", 5),
    ("stream", "yes"),
    ("stream_options", []),
    ("n", 0),
    ("n", 10**6),
    ("temperature", -1),
    ("temperature", "hot"),
    ("temperature", 1e308),
    ("top_p", -0.1),
    ("cache_salt", 5),
    ("top_p", 1.5),
    ("top_k", -2),
    ("top_k", 10**30),
    ("min_p", 2),
    ("presence_penalty", 3),
    ("repetition_penalty", 0),
    ("seed", 2**64),
    ("max_tokens", -1),
    ("max_tokens", 1.5),
    ("max_tokens", True),
    ("max_completion_tokens", -1),
    ("min_tokens", -1),
    ("stop", [""]),
    ("stop", [1]),
    ("stop_token_ids", [10**6]),
    ("logit_bias", {"word": 1}),
    ("logit_bias", {"-1": 1}),
    ("logit_bias", {"5": "much"}),
    ("allowed_token_ids", []),
    ("allowed_token_ids", [10**6]),
    ("request_id", "a" * 2000),
    ("best_of", 3),
    ("response_format", {"type": "json_schema"}),
    ("structured_outputs", {"regex": "a", "choice": ["a"]}),
    ("structured_outputs", {"choice": []}),
    ("structured_outputs", {"structural_tag": "{}"}),
    ("guided_regex", "a("),
]
BAD = [
    *((route, name, value) for route in GOOD for name, value in BAD_ANYWHERE),
    *(
        (COMPLETIONS, "prompt", prompt)
        for prompt in (None, "", [], [[]], 5, [-1], [10**6], [2**70], [1.5], [True], [1, "a"], {})
    ),
    (COMPLETIONS, "prompt", [[[1]]]),
    (COMPLETIONS, "prompt", [COUNTING, ""]),
    (COMPLETIONS, "prompt", [1] * 256),
    (COMPLETIONS, "prompt", "word " * 300),
    (COMPLETIONS, "prompt", "word " * 10**6),
    (COMPLETIONS, "prompt", ["a"] * 2000),
    (COMPLETIONS, "max_tokens", 250),
    (COMPLETIONS, "max_completion_tokens", 250),
    (COMPLETIONS, "logprobs", 21),
    (COMPLETIONS, "prompt_logprobs", 21),
    (CHAT, "max_tokens", 0),
    (COMPLETIONS, "suffix", "end"),
    (COMPLETIONS, "thinking_token_budget", 0),
    *((CHAT, "messages", messages) for messages in (None, [], "Hello", ["Hello"], [{}])),
    (CHAT, "messages", [{"role": "wizard", "content": "Hello"}]),
    (CHAT, "messages", [{"role": ["user"], "content": "Hello"}]),
    (CHAT, "messages", [{"role": "user"}]),
    (CHAT, "messages", [{"role": "user", "content": 5}]),
    (CHAT, "messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
    (CHAT, "messages", [{"role": "user", "content": "word " * 300}]),
    (CHAT, "top_logprobs", 2),
    (CHAT, "top_logprobs", 21),
    (CHAT, "tools", [{"type": "function", "function": {}}]),
    (CHAT, "tools", [{"type": "function", "function": {"name": "f", "parameters": []}}]),
    (CHAT, "tools", ["weather"]),
    (CHAT, "tool_choice", "always"),
    (CHAT, "tool_choice", {"type": "function", "function": {"name": "absent"}}),
    (CHAT, "messages", [USER, {"role": "assistant", "tool_calls": [{"id": "c1"}]}]),
    (CHAT, "tool_choice", "required"),
    (CHAT, "chat_template_kwargs", []),
]
MALFORMED = {
    "empty": b"",
    "cut short": b'{"prompt": "a',
    "a list": b"[]",
    "not a number": b'{"prompt": "a", "temperature": NaN}',
    "infinite": b'{"prompt": "a", "temperature": 1e999}',
    "endless digits": b'{"prompt": "a", "seed": ' + b"9" * 10_000 + b"}",
    "not UTF-8": b'{"prompt": "\xff"}',
    "half a surrogate pair": b'{"prompt": "\\ud800"}',
    "deep": b'{"prompt": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
}


@pytest.mark.parametrize(("route", "name", "value"), BAD, ids=lambda part: str(part)[:24])
def test_a_bad_field_gets_400_by_name_before_any_stream(server, route, name, value):
    response = server.http.post(route, json=GOOD[route] | {"stream": True, name: value})
    assert error_of(response, 400)["param"].startswith(name)


@pytest.mark.parametrize("kind", MALFORMED)
def test_a_malformed_body_gets_400(server, kind):
    error = error_of(server.http.post(COMPLETIONS, content=MALFORMED[kind]), 400)
    assert "body" in error["message"]


def test_a_body_from_a_file_that_windows_saved(server):
    text = '{"prompt": "é"}\r\n'
    response = server.http.post("/tokenize", content=text.encode("utf-8-sig"))
    assert response.json() == server.http.post("/tokenize", json={"prompt": "é"}).json()
    response = server.http.post("/tokenize", content=text.encode("utf-16"))
    assert "UTF-8" in error_of(response, 400)["message"]


@pytest.mark.parametrize("words", [300, 10**6])
def test_a_full_context_has_openais_code(server, words):
    text = "word " * words
    for route, body in [
        (COMPLETIONS, {"prompt": text}),
        (CHAT, {"messages": [{"role": "user", "content": text}]}),
        ("/v1/responses", {"input": text}),
    ]:
        error = error_of(server.http.post(route, json=body), 400)
        assert error["code"] == "context_length_exceeded"


def test_a_chats_limit_is_cut_to_fit_the_context(server):
    reply = chat(
        server, [{"role": "user", "content": "word " * 220}], max_tokens=32000, ignore_eos=True
    )
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 256)


def test_refusals_are_logged_at_a_limited_rate_and_without_the_clients_text(caplog, monkeypatch):
    log, clock = RefusalLog(), [0]
    monkeypatch.setattr("inspan.server.errors.time", SimpleNamespace(monotonic=lambda: clock[0]))
    caplog.set_level("INFO", "inspan")
    for text in ["`stop` cannot be ['secret'].", "The model's template refused: secret"] * 16:
        log.note(CHAT, HttpError(400, text))
    clock[0] = 61
    log.note(CHAT, HttpError(429, "The server is full."))
    assert len(caplog.messages) == 11
    assert "secret" not in caplog.text and "The model's template refused" in caplog.text
    assert "429 (22 before it were not logged): 'The server is full.'" in caplog.messages[-1]


def test_a_logged_reason_keeps_the_words_that_explain_it(caplog):
    caplog.set_level("INFO", "inspan")
    reason = """`input[3]` is of type 'shell_call', and must be "message" or"""
    RefusalLog().note(CHAT, HttpError(400, f"""{reason} "a secret's"."""))
    assert caplog.messages[0].endswith(ascii(reason))


def test_a_wrong_base_url_is_logged(caplog):
    """Not on a shared server, whose ten lines a minute may be spent."""
    caplog.set_level("INFO", "inspan")
    request = Request({"type": "http", "method": "POST", "path": "/v1/v1/messages"})
    asyncio.run(_no_such_route(SimpleNamespace(refusals=RefusalLog()), request, HTTPException(404)))
    assert "404: 'There is no route POST /v1/v1/messages.'" in caplog.text


def test_an_unknown_model_gets_404(server):
    with pytest.raises(openai.NotFoundError) as raised:
        complete(server, model="other", stream=True)
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")


def test_unknown_routes_and_methods_have_the_error_shape(server):
    assert "/v1/nothing" in error_of(server.http.post("/v1/nothing"), 404)["message"]
    response = server.http.get(CHAT)
    assert "POST" in error_of(response, 405)["message"]
    assert response.headers["allow"] == "POST"


def test_bad_requests_disturb_no_other(server):
    expected = complete(server, max_tokens=24).choices[0].text
    streamed = ""
    for chunk in complete(server, max_tokens=24, stream=True):
        streamed += chunk.choices[0].text
        error_of(server.http.post(COMPLETIONS, json={"prompt": [[5], [10**6]]}), 400)
    assert streamed == expected


@pytest.mark.parametrize(("route", "body_type"), [(COMPLETIONS, CompletionBody), (CHAT, ChatBody)])
def test_null_and_neutral_values_are_accepted(server, route, body_type):
    nulls = dict.fromkeys([*body_type.__struct_fields__, *body_type.unsupported])
    neutral = {name: values[0] for name, values in body_type.unsupported.items() if values}
    for extra in (nulls, neutral, {"best_of": 1, "user": "me", "metadata": {}, "top_k": 40.0}):
        response = server.http.post(route, json=extra | GOOD[route] | {"max_tokens": 1})
        assert response.status_code == 200, response.text


def test_an_unknown_field_is_logged_once_and_as_text(server):
    for _ in range(2):
        assert complete(server, max_tokens=1, store=False, **{"odd\n\x1b[2J": 1}).choices
    assert server.log.count(r"'odd\n\x1b[2J'") == 1
    assert "\x1b[2J" not in server.log
    assert "store" not in server.log


def test_a_model_that_generates_makes_no_embeddings_or_scores(server):
    for route in "/v1/embeddings", "/rerank":
        fields = {"input": "a"} if "embed" in route else {"query": "a", "documents": ["b"]}
        response = server.http.post(route, json=fields)
        assert response.status_code == 400 and "--runner pooling" in response.text
