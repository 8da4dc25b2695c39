"""A real embedding model and a real reranker on one port."""

import base64
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.serving import serving, wait_until

QUERY = "Hello world."
BERLIN = (
    "Berlin has 3,520,031 registered inhabitants in an area of 891.82 square kilometers.\n\t"
    "It is big."
)
LONG = "The quick brown fox jumps over the lazy dog. " * 90
# From sentence-transformers 6.3: the first values of each embedding, and the query's scores.
EMBEDDINGS = {
    QUERY: [-0.027708, 0.026686, -0.015977, 0.027548],
    BERLIN: [0.143011, -0.017676, -0.011042, 0.028528],
}
SCORES = {QUERY: 7.926543, BERLIN: -10.873764}


@pytest.fixture(scope="module")
def server():
    models = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
    flags = "--served-model-name", "embed", "rerank", "--dtype", "float32"
    with serving(*models, *flags) as server:
        yield server


def embed(server, given, **fields):
    reply = server.client.embeddings.create(model="embed", input=given, **fields)
    return np.array([one.embedding for one in reply.data])


def post(server, route, **fields):
    response = server.http.post(route, json={"model": "rerank"} | fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_embeddings_are_those_of_sentence_transformers_in_every_form(server):
    vectors = embed(server, list(EMBEDDINGS))  # the SDK asks for base64
    np.testing.assert_allclose(vectors[:, :4], list(EMBEDDINGS.values()), atol=1e-4)
    np.testing.assert_allclose(
        embed(server, QUERY, encoding_format="float"), vectors[:1], atol=1e-6
    )
    tokens = post(server, "/tokenize", model="embed", prompt=QUERY)["tokens"]
    reply = post(server, "/v1/embeddings", model="embed", input=tokens, encoding_format="base64")
    assert (reply["model"], reply["usage"]["prompt_tokens"]) == ("embed", len(tokens))
    decoded = np.frombuffer(base64.b64decode(reply["data"][0]["embedding"]), "<f4")
    np.testing.assert_allclose(decoded, vectors[0], atol=1e-6)
    short = vectors[:, :32] / np.linalg.norm(vectors[:, :32], axis=1, keepdims=True)
    np.testing.assert_allclose(embed(server, list(EMBEDDINGS), dimensions=32), short, atol=1e-6)


def test_a_text_is_cut_only_if_that_is_asked_for(server):
    with pytest.raises(
        openai.BadRequestError, match=r"is 256 tokens, and input 1 has 902"
    ) as error:
        embed(server, [QUERY, LONG])
    assert error.value.code == "context_length_exceeded"
    cut = embed(server, LONG, extra_body={"truncate_prompt_tokens": 12})
    np.testing.assert_allclose(cut, embed(server, LONG[:45]), atol=1e-6)


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank(server, route):
    reply = post(server, route, query=QUERY, documents=[BERLIN, {"text": QUERY}], top_n=1)
    score = pytest.approx(SCORES[QUERY], abs=1e-4)
    assert reply["results"] == [{"index": 1, "relevance_score": score, "document": {"text": QUERY}}]


def test_score_and_classify(server):
    data = post(server, "/score", text_1=QUERY, text_2=list(SCORES))["data"]
    assert [one["score"] for one in data] == pytest.approx(list(SCORES.values()), abs=1e-4)
    cut = post(server, "/v1/score", queries=QUERY, documents=QUERY + LONG, max_tokens_per_doc=3)
    assert cut["data"][0]["score"] == pytest.approx(SCORES[QUERY], abs=1e-4)
    (cosine,) = post(server, "/score", model="embed", queries=[QUERY], documents=[BERLIN])["data"]
    assert cosine["score"] == pytest.approx(np.dot(*embed(server, [QUERY, BERLIN])), abs=1e-5)
    (one,) = post(server, "/classify", input=QUERY)["data"]
    assert (one["label"], one["num_classes"], len(one["probs"])) == ("LABEL_0", 1, 1)


CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


@pytest.mark.parametrize(
    "route, fields, said",
    [
        ("/v1/chat/completions", CHAT, "Use /v1/embeddings"),
        ("/v1/messages", CHAT | {"model": "rerank"}, "Use /rerank"),
        ("/v1/responses", {"input": "Hi"}, "Use /v1/embeddings"),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 999}, "Use /v1/embeddings"),
        ("/classify", {"input": "Hi"}, "Use /v1/embeddings"),
        ("/v1/embeddings", {"model": "rerank", "input": "Hi"}, "Use /rerank"),
        ("/v1/embeddings", {"input": []}, "has 0 entries"),
        ("/v1/embeddings", {"input": [""] * 2049}, "`texts` of --request-limits"),
        ("/v1/embeddings", {"input": [[]]}, "has no tokens"),
        ("/v1/embeddings", {"input": [30522]}, "token id 30522"),
        ("/v1/embeddings", {"input": ["Hi", [1]]}, "both texts and token ids"),
        ("/v1/embeddings", {"input": "Hi", "dimensions": 385}, "1 to 384"),
        ("/v1/embeddings", {"input": "Hi", "prompt_name": "query"}, "no prompt `query`"),
        ("/v1/embeddings", {"input": "Hi", "instruction": "Be good"}, "no effect"),
        ("/v1/embeddings", {"input": "Hi", "truncate_prompt_tokens": 2}, "nothing would be left"),
        ("/score", {"queries": ["a", "b"], "documents": ["c"]}, "2 queries and 1 documents"),
        ("/score", {"queries": "a"}, "exactly one of `documents`"),
    ],
)
def test_refusals(server, route, fields, said):
    response = server.http.post(route, json=fields)
    assert response.status_code == 400 and said in response.json()["error"]["message"]


def test_requests_survive_a_killed_worker(server):
    texts = [f"{BERLIN} {n}" for n in range(100)]  # two packs
    expected = embed(server, texts)
    with ThreadPoolExecutor(1) as pool, server.worker_paused() as worker:
        waiting = pool.submit(embed, server, texts)
        wait_until(lambda: server.occupancy()["running"], "a step to be sent")
        os.kill(worker.pid, signal.SIGKILL)
    np.testing.assert_allclose(waiting.result(), expected, atol=1e-6)
    assert "worker-died" in server.log
