"""Three tiny models on one port, with room for two, through the official SDKs."""

import concurrent.futures
import json
import os
import signal

import anthropic
import openai
import pytest

from tests.server.support import USER
from tests.serving import is_alive, serving, wait_until, write_tiny_model

LENGTHS = {"a": 100_000, "b": 200, "c": 300}
CONFIG = """\
load-format: dummy
dtype: float32
max-restarts: 0
max-loaded-models: 2
enable-sleep-mode: true
models:
  - {{model: {0}/a, served-model-name: [a, alias], max-model-len: 100000}}
  - {{model: {0}/b, served-model-name: [b, "*"], max-model-len: 200, response-role: bot}}
  - {{model: {0}/c, served-model-name: c, max-model-len: 300}}
"""


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    """Each model ends a reply at a length of its own, which shows who answered."""
    folder = tmp_path_factory.mktemp("several")
    for length, name in enumerate(LENGTHS, 1):
        (folder / name).mkdir()
        write_tiny_model(folder / name, top_k=1, max_new_tokens=length)
    (folder / "models.yaml").write_text(CONFIG.format(folder))
    with serving("--config", folder / "models.yaml") as running:
        yield running
        processes = running.descendants()
        assert "Traceback" not in running.log
    wait_until(lambda: not any(map(is_alive, processes)), "every process to end")


def states(server):
    return {model["name"]: model["state"] for model in server.status()["models"]}


def chat(server, model, **fields):
    return server.client.chat.completions.create(model=model, messages=[USER], **fields)


def held(server, name):
    return next(m["held_requests"] for m in server.status()["models"] if m["name"] == name)


def test_each_is_listed_and_those_that_fit_are_loaded(several):
    cards = {card.id: card.max_model_len for card in several.client.models.list()}
    assert cards == LENGTHS | {"alias": LENGTHS["a"]}
    assert states(several) == {"a": "ready", "b": "ready", "c": "sleeping"}
    shares = [model["memory_share"] for model in several.status()["models"]]
    assert 0 < shares[0] + shares[1] < 1


def test_what_needs_no_weights_loads_none(several):
    reply = several.http.post("/tokenize", json={"model": "c", "prompt": "Hello"})
    assert reply.json()["max_model_len"] == LENGTHS["c"]
    with pytest.raises(openai.BadRequestError, match="300 tokens"):
        several.client.completions.create(model="c", prompt=[1] * 300, stream=True)
    assert several.http.get("/health").status_code == 200
    assert states(several)["c"] == "sleeping"


@pytest.mark.parametrize(("asked", "name", "tokens"), [("alias", "a", 1), ("haiku", "b", 2)])
def test_every_protocol_goes_by_the_name(several, asked, name, tokens):
    reply = chat(several, asked)
    assert (reply.model, reply.usage.completion_tokens) == (name, tokens)
    assert reply.choices[0].message.role == {"a": "assistant", "b": "bot"}[name]
    response = several.client.responses.create(model=asked, input="Hello")
    assert (response.model, response.usage.output_tokens) == (name, tokens)
    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=several.url, api_key="unused", http_client=http) as client:
        assert client.messages.create(model=asked, messages=[USER], max_tokens=1).model == name
    for route, body in {
        "/invocations": {"prompt": "Hello"},
        "/inference/v1/generate": {"token_ids": [1]},
    }.items():
        assert several.http.post(route, json={"model": asked, **body}).json()["model"] == name


def test_a_request_loads_its_model_and_the_least_recently_used_leaves(several):
    chat(several, "b")
    chat(several, "a")
    several.http.get("/health?model=b")  # which is no use of it
    assert chat(several, "c").usage.completion_tokens == 3
    assert states(several) == {"a": "ready", "b": "sleeping", "c": "ready"}
    assert several.http.get("/status?model=c").json()["totals"]["output_tokens"] == 3
    metrics = several.http.get("/metrics").text
    assert 'vllm:generation_tokens_total{engine="0",model_name="c"} 3.0' in metrics
    assert 'model_name="b",sleep_state="awake"} 0.0' in metrics


def test_a_sleep_waits_for_open_requests_and_holds_new_ones_until_the_wake(several):
    before = chat(several, "a", max_tokens=5).choices[0].message.content
    body = {"model": "a", "messages": [USER], "max_tokens": 5, "stream": True}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with chat(several, "a", max_tokens=99_000, stream=True, extra_body={"ignore_eos": True}):
            sleeping = pool.submit(several.http.post, "/sleep?model=a")
            wait_until(lambda: states(several)["a"] == "draining", "the drain")
            assert chat(several, "c").choices and not sleeping.done()
        assert sleeping.result().json() == {"is_sleeping": True}
    assert several.http.get("/is_sleeping").json() == {"is_sleeping": False}
    with several.http.stream("POST", "/v1/chat/completions", json=body) as reply:
        lines = reply.iter_lines()
        assert ": keep-alive" in lines and held(several, "a") == 1
        assert several.http.post("/wake_up?model=a").json() == {"is_sleeping": False}
        chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == before


def test_one_models_failure_leaves_the_others_serving(several):
    chat(several, "c")
    (replica,) = several.http.get("/status?model=c").json()["replicas"]
    os.kill(replica["workers"][0]["pid"], signal.SIGKILL)
    wait_until(lambda: states(several)["c"] == "failed", "the failure")
    with pytest.raises(openai.InternalServerError, match="worker-died"):
        chat(several, "c")
    assert chat(several, "a").choices
    codes = [several.http.get(path).status_code for path in ("/health", "/live", "/health?model=c")]
    assert codes == [200, 200, 503]


def test_bad_calls_to_sleep(several, tiny_server):
    assert "`level` is 1 or 2" in several.http.post("/sleep?level=3").text
    refusal = tiny_server.http.post("/sleep")
    assert refusal.status_code == 404 and "--enable-sleep-mode" in refusal.text
