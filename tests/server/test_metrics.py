"""/metrics, read with Prometheus's own parser and compared with what the replies said."""

import time
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from tests.server.support import COMPLETIONS, complete, read_metrics
from tests.serving import wait_until

# The series that vLLM's Grafana dashboard draws.
DASHBOARD = """e2e_request_latency_seconds_bucket prompt_tokens_total generation_tokens_total
inter_token_latency_seconds_bucket num_requests_running num_requests_waiting kv_cache_usage_perc
time_to_first_token_seconds_bucket request_prompt_tokens_bucket request_generation_tokens_bucket
request_success_total request_queue_time_seconds_sum request_prefill_time_seconds_sum
request_decode_time_seconds_sum request_max_num_generation_tokens_sum"""


def growth(server, before):
    now = Counter(read_metrics(server.http))
    now.subtract(before)
    return now


def test_names_labels_and_buckets(tiny_server):
    complete(tiny_server, model="tiny")
    response = tiny_server.http.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    families = [f for f in text_string_to_metric_families(response.text) if "vllm:" in f.name]
    samples = [sample for family in families for sample in family.samples]
    assert {f"vllm:{name}" for name in DASHBOARD.split()} <= {sample.name for sample in samples}
    assert {(s.labels["model_name"], s.labels["engine"]) for s in samples} == {("tiny", "0")}
    for family in (family for family in families if family.type == "histogram"):
        *buckets, count, _ = family.samples
        bounds, counts = [float(b.labels["le"]) for b in buckets], [b.value for b in buckets]
        assert (bounds, counts) == (sorted(set(bounds)), sorted(counts))
        assert counts[-1] == count.value > 0


def test_counts_equal_what_the_replies_reported(tiny_server):
    before, began = read_metrics(tiny_server.http), time.monotonic()
    prompt, fields = list(range(700, 740)), {"model": "tiny", "ignore_eos": True}
    first = complete(tiny_server, prompt, max_tokens=6, return_token_ids=True, **fields)
    replies = [
        first,
        complete(tiny_server, [prompt, [5, 6, 7]], n=3, max_tokens=4, **fields),
        complete(tiny_server, prompt, stop_token_ids=first.choices[0].token_ids[:1], **fields),
    ]
    tiny_server.http.get("/health")  # whose token is no request's
    seconds, grown = time.monotonic() - began, growth(tiny_server, before)

    made = sum(reply.usage.completion_tokens for reply in replies)
    cached = sum(reply.usage.prompt_tokens_details.cached_tokens for reply in replies)
    assert grown["vllm:generation_tokens_total"] == made == 31
    assert grown["vllm:request_generation_tokens_sum"] == made
    assert grown["vllm:prompt_tokens_total"] == sum(reply.usage.prompt_tokens for reply in replies)
    assert grown["vllm:prefix_cache_hits_total"] == cached == 64
    assert grown["vllm:request_success_total{length}"] == 7
    assert grown["vllm:request_success_total{stop}"] == 1
    assert grown["vllm:time_to_first_token_seconds_count"] == 8
    drafted = grown["vllm:spec_decode_num_accepted_tokens_total"]
    assert made - 8 - drafted <= grown["vllm:inter_token_latency_seconds_count"] <= made - 8
    assert (grown["vllm:request_params_n_count"], grown["vllm:request_params_n_sum"]) == (4, 8)
    assert grown["vllm:request_max_num_generation_tokens_sum"] == 6 + 4 + 4 + 1
    assert grown["vllm:iteration_tokens_total_sum"] >= 40 + made - 8
    assert grown["vllm:num_preemptions_total"] == 0
    phases = [grown[f"vllm:request_{p}_time_seconds_sum"] for p in ("queue", "prefill", "decode")]
    assert min(phases) > 0
    assert max(phases) < grown["vllm:e2e_request_latency_seconds_sum"] < 6 * seconds


def test_an_open_request_and_its_abort(tiny_server):
    before = read_metrics(tiny_server.http)
    body = {"prompt": "a", "max_tokens": 200_000, "ignore_eos": True, "stream": True}
    with tiny_server.http.stream("POST", COMPLETIONS, json=body) as stream:
        lines = stream.iter_lines()
        next(lines)
        during = read_metrics(tiny_server.http)
        assert tiny_server.http.get("/load").json() == {"server_load": 1}
    assert during["vllm:num_requests_running"] == during["inspan:open_requests"] == 1
    assert 0 < during["vllm:kv_cache_usage_perc"] < 1
    assert during["vllm:generation_tokens_total"] > before["vllm:generation_tokens_total"]
    wait_until(lambda: not read_metrics(tiny_server.http)["vllm:num_requests_running"], "the abort")
    assert growth(tiny_server, before)["vllm:request_success_total{abort}"] == 1
    assert tiny_server.http.get("/load").json() == {"server_load": 0}
