"""`chat` and `bench` against `inspan serve`."""

import json

import pytest

from inspan.cli.main import main
from tests.serving import MODEL, serving


@pytest.fixture(scope="module")
def url():
    with serving(MODEL, "--max-model-len", "128", "--seed", "0") as server:
        yield server.url


def test_chat_prints_a_reply(url, capsys):
    assert main(["chat", "--url", url, "-q", "What is the capital of France?"]) == 0
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_bench_gets_the_lengths_that_it_asks_for(url, capsys, backend):
    flags = ["--num-prompts", "3", "--input-len", "40", "--output-len", "6", "--seed", "0"]
    assert main(["bench", "--base-url", url, "--backend", backend, *flags, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["model_id"], report["total_output_tokens"]) == (MODEL, 18)
    assert report["p50_itl_ms"] is not None
    if backend == "openai":  # a chat template adds tokens of its own, and shares them
        assert report["total_input_tokens"] == pytest.approx(120, abs=3)
        assert not report["cached_input_tokens"]


def test_bench_passes_on_the_reason_for_a_refusal(url, capsys):
    assert main(["bench", "--base-url", url, "--num-prompts", "2", "--input-len", "200"]) == 1
    errors = capsys.readouterr().err
    assert "2 of 2 requests failed" in errors and "HTTP 400" in errors and "128" in errors
