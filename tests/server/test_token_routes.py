"""The routes that deal in token ids, and SageMaker's."""

import json

import pytest
from transformers import AutoTokenizer

import inspan
from tests.server.scripts import asking
from tests.server.support import CHAT, COMPLETIONS, COUNTING, USER, complete, events
from tests.serving import model_folder

GENERATE = "/inference/v1/generate"
AFTER = "structured_outputs_after"
TEXT = "<|im_start|> naïve 東京 🙂\n"


@pytest.fixture(scope="module")
def reference():
    return AutoTokenizer.from_pretrained(model_folder())


def post(server, route, **body):
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def test_text_to_tokens_and_back(server, reference):
    tokens = reference.encode(TEXT)
    assert post(server, "/tokenize", prompt=TEXT, return_token_strs=True) == {
        "count": len(tokens),
        "max_model_len": 256,
        "tokens": tokens,
        "token_strs": reference.convert_ids_to_tokens(tokens),
    }
    assert post(server, "/detokenize", tokens=tokens) == {"prompt": TEXT}
    assert post(server, "/tokenize", prompt="")["tokens"] == []
    assert post(server, "/detokenize", tokens=[]) == {"prompt": ""}


def test_a_prompt_beyond_the_context_can_be_counted(server):
    assert post(server, "/tokenize", prompt=" a" * 1000)["count"] == 1000


@pytest.mark.parametrize("prompts", [True, False])
def test_messages_to_tokens(server, reference, prompts):
    expected = reference.apply_chat_template([USER], add_generation_prompt=prompts)["input_ids"]
    got = post(server, "/tokenize", messages=[USER], add_generation_prompt=prompts)
    assert (got["tokens"], got["token_strs"]) == (expected, None)


def test_generate_gives_the_tokens_of_a_completion(server):
    choice = complete(server, logprobs=1, return_token_ids=True).choices[0]
    sampling = {"temperature": 0, "max_tokens": 8, "logprobs": 1, "prompt_logprobs": 0}
    body = {"token_ids": choice.prompt_token_ids, "sampling_params": sampling, "request_id": "r"}
    reply = post(server, GENERATE, **body)
    (own,) = reply["choices"]
    assert (own["token_ids"], own["finish_reason"]) == (choice.token_ids, "length")
    scores = [entry["logprob"] for entry in own["logprobs"]["content"]]
    assert scores == pytest.approx(choice.logprobs.token_logprobs, abs=1e-3)
    assert len(reply["prompt_logprobs"]) == len(choice.prompt_token_ids)

    chunks = events(server.http.post(GENERATE, json=body | {"stream": True}))
    assert [t for chunk in chunks for t in chunk["choices"][0]["token_ids"]] == choice.token_ids
    assert {chunk["request_id"] for chunk in [reply, *chunks]} == {"r"}


def test_generate_takes_what_render_gives(server):
    fields = {"temperature": 0, "max_tokens": 20, "stop": [", 7"], "logit_bias": {"9": -5}}
    expected = complete(server, return_token_ids=True, **fields).choices[0]
    (rendered,) = post(server, f"{COMPLETIONS}/render", prompt=COUNTING, **fields)
    (choice,) = post(server, GENERATE, **rendered)["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == (expected.token_ids, "stop")


def test_a_rendered_constraint_still_starts_after_the_reasoning(scripted):
    body = {
        "messages": [asking("answer"), {"role": "assistant", "content": "<think>\nSo"}],
        "continue_final_message": True,
        "structured_outputs": {"choice": ["cold"]},
        "temperature": 0,
    }
    (choice,) = post(scripted, GENERATE, **post(scripted, f"{CHAT}/render", **body))["choices"]
    text = post(scripted, "/detokenize", tokens=choice["token_ids"])["prompt"]
    assert "".join(text.split()) == "<think>Itiscold.</think>cold"


@pytest.mark.parametrize(
    ("route", "body"), [(CHAT, {"messages": [USER]}), (COMPLETIONS, {"prompt": COUNTING})]
)
def test_invocations(server, route, body):
    body = body | {"temperature": 0, "max_tokens": 4}
    assert post(server, "/invocations", **body)["choices"] == post(server, route, **body)["choices"]


def test_ping_and_version(server):
    assert server.http.get("/ping").status_code == server.http.post("/ping").status_code == 200
    assert server.http.get("/version").json() == {"version": inspan.__version__}


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": [USER]}, "prompt"),
        ("/tokenize", {"messages": [USER], "chat_template": "x"}, "chat_template"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [2**40]}, "tokens"),
        ("/invocations", {"inputs": "a"}, "prompt"),
        (f"{COMPLETIONS}/render", {"prompt": ""}, "prompt"),
        (f"{COMPLETIONS}/render", {"prompt": [10**9]}, "prompt"),
        (f"{CHAT}/render", {"messages": [USER], "logit_bias": {"999999": 1}}, "logit_bias"),
        (GENERATE, {"token_ids": [1] * 256}, "token_ids"),
        (GENERATE, {"token_ids": [1], "sampling_params": {AFTER: "</think>"}}, AFTER),
        (GENERATE, {"token_ids": [1], "sampling_params": {"top_p": 7}}, "top_p"),
        (GENERATE, {"token_ids": [1], "sampling_params": {"bad_words": [" "]}}, "bad_words"),
    ],
)
def test_a_bad_body(server, route, body, param):
    response = server.http.post(route, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_tokenizer_info_has_what_the_models_files_have(server):
    config = json.loads((model_folder() / "tokenizer_config.json").read_text())
    info = server.http.get("/tokenizer_info").json()
    for key in ("bos_token", "eos_token", "pad_token", "chat_template"):
        assert info[key] == config[key]
    assert server.http.get("/tokenizer_info?model=other").status_code == 404
