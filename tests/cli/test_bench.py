import itertools
import json
import math
import statistics
import threading
import time

import msgspec
import pytest

from inspan.cli.bench.load import Measurement, Timeline
from inspan.cli.bench.report import summarise
from inspan.cli.bench.workload import Workload
from inspan.cli.client.replies import Chunk, Usage
from inspan.cli.main import main
from tests.cli.mock_api import (
    DONE,
    WAIT_SECONDS,
    delta,
    event,
    mock_api,
    refusing_url,
    text,
    usage,
)


def healthy(call):
    """Its counts match neither the lengths asked for nor the number of chunks."""
    counts = usage(11, 5, prompt_tokens_details={"cached_tokens": 2})
    call.stream(text("a"), text("b"), text("c", "length"), counts, DONE)


def workload(**changes):
    sizes = {"requests": 4, "warm_ups": 0, "input_length": 8, "output_length": 8}
    plain = {"concurrency": None, "rate": math.inf, "prefix_length": 0, "length_spread": 0}
    return Workload("/completions", **(sizes | plain | {"sampling": {}, "seed": 0} | changes))


@pytest.fixture
def bench(capsys, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(url, *flags):
        arguments = ["bench", "--base-url", url, "--num-prompts", "4", *map(str, flags)]
        status, (out, errors) = main(arguments), capsys.readouterr()
        return status, json.loads(out) if out and "--json" in flags else out, errors

    return run


def test_a_command_line_for_vllm(bench, tmp_path):
    flags = """serve --dataset-name random --backend openai-chat --endpoint /v1/chat/completions
        --served-model-name alias --model org/name --tokenizer org/name --top-k 3 --disable-tqdm
        --percentile-metrics ttft --save-result --result-filename r.json --metadata tp=2"""
    with mock_api(healthy) as api:
        status, table, errors = bench(api.url, *flags.split(), "--result-dir", tmp_path / "new")
    assert status == 0 and "--tokenizer is not needed" in errors
    assert "Time to first token" in table and "Whole request" not in table
    for call in api.calls:
        assert call.path == "/v1/chat/completions"
        assert (call.body["model"], call.body["top_k"]) == ("alias", 3)
        assert len(call.body["messages"][0]["content"].split()) == 1024
    saved = json.loads((tmp_path / "new" / "r.json").read_text())
    assert (saved["completed"], saved["tp"]) == (4, "2")
    assert saved["median_ttft_ms"] == pytest.approx(saved["p50_ttft_ms"])
    status, _, errors = bench(api.url, "--backend", "vllm", "--endpoint", "/v1/chat/completions")
    assert status == 2 and "--endpoint" in errors


def test_bursts_keep_the_mean_rate():
    times = list(workload(requests=4000, rate=10, burstiness=0.25).arrivals())
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert statistics.mean(gaps) == pytest.approx(0.1, rel=0.1)
    assert statistics.stdev(gaps) == pytest.approx(0.2, rel=0.15)


def test_tokens_are_counted_by_the_server_and_warm_ups_left_out(bench):
    with mock_api(healthy) as api:
        status, report, errors = bench(api.url, "--json", "--num-warmups", 2)
    assert (status, errors, len(api.calls)) == (0, "", 6)
    assert (report["model_id"], report["completed"], report["failed"]) == ("first", 4, 0)
    assert (report["total_input_tokens"], report["cached_input_tokens"]) == (44, 8)
    assert report["output_throughput"] * report["duration"] == pytest.approx(20)
    assert 0 < report["p50_ttft_ms"] <= report["p99_ttft_ms"] <= report["p99_e2el_ms"]


def test_the_table_has_the_counts_and_the_percentiles_asked_for(bench):
    with mock_api(healthy) as api:
        status, table, _ = bench(api.url, "--seed", 7, "--metric-percentiles", "99.9,25")
    lines = [" ".join(line.split()) for line in table.splitlines()]
    assert status == 0
    assert {"first, seed 7", "Output tokens 20", "Latency (ms) mean p25 p99.9"} <= set(lines)


def test_flags_shape_the_requests(bench):
    flags = "--model", "m", "--input-len", 30, "--output-len", 9, "--temperature", 0
    with mock_api(healthy) as api:
        bench(api.url, *flags, "--api-key", "key")
        bench(api.url, *flags, "--backend", "openai-chat", "--no-ignore-eos")
    plain, chat = api.calls[0], api.calls[-1]
    assert (plain.path, chat.path) == ("/v1/completions", "/v1/chat/completions")
    assert plain.headers["Authorization"] == "Bearer key"
    assert len(plain.body.pop("prompt").split()) == 30
    assert len(chat.body.pop("messages")[0]["content"].split()) == 30
    common = {"model": "m", "max_tokens": 9, "temperature": 0, "stream": True}
    common["stream_options"] = {"include_usage": True}
    assert (plain.body, chat.body) == (common | {"ignore_eos": True}, common)


def test_host_and_port_name_the_server_too():
    with mock_api(healthy) as api:
        flags = ["--host", "127.0.0.1", "--port", str(api.server_port), "--num-prompts", "1"]
        assert main(["bench", *flags, "--api-key", ""]) == 0
    assert len(api.calls) == 1


def test_prompts_differ_within_and_between_runs_unless_the_seed_is_given(bench):
    def beginnings(*flags):
        with mock_api(healthy) as api:
            bench(api.url, "--num-warmups", 2, *flags)
        return {tuple(call.body["prompt"].split()[:8]) for call in api.calls}

    assert len(beginnings() | beginnings()) == 12
    assert beginnings("--seed", 0) == beginnings("--seed", 0) != beginnings("--seed", 1)


def test_a_prefix_is_shared_and_lengths_vary_as_asked():
    bodies = list(itertools.islice(workload(prefix_length=5, length_spread=0.25).bodies("m"), 200))
    prompts = [body["prompt"].split() for body in bodies]
    assert len({tuple(words[:5]) for words in prompts}) == 1
    assert {len(words) - 5 for words in prompts} == {6, 7, 8, 9, 10}
    assert {body["max_tokens"] for body in bodies} == {6, 7, 8, 9, 10}


def test_arrivals_average_the_rate():
    assert list(workload().arrivals()) == [0, 0, 0, 0]
    assert list(workload(requests=5000, rate=50).arrivals())[-1] == pytest.approx(100, rel=0.05)


def test_no_request_leaves_before_it_is_due(bench):
    *_, last_due = workload(rate=10).arrivals()
    with mock_api(healthy) as api:
        _, report, _ = bench(api.url, "--json", "--request-rate", 10, "--seed", 0)
    assert report["duration"] > 0.9 * last_due > 0.1


@pytest.mark.parametrize(("flags", "expected"), [(("--max-concurrency", 3), 3), ((), 120)])
def test_concurrency_is_reached_and_not_passed(bench, flags, expected):
    together, open_calls, counts = threading.Barrier(expected, timeout=WAIT_SECONDS), set(), []

    def script(call):
        open_calls.add(call)
        counts.append(len(open_calls))
        together.wait()
        time.sleep(0.005)  # room for one request too many to show
        open_calls.remove(call)
        healthy(call)

    with mock_api(script) as api:
        status, _, _ = bench(api.url, "--num-prompts", 120, *flags)
    assert (status, max(counts)) == (0, expected)


def test_failures_are_counted_explained_and_left_out_of_the_figures(bench):
    scripts = [
        healthy,
        *[lambda call: call.respond(429, '{"error": {"message": "Busy."}}')] * 2,
        lambda call: call.begin(text("a"), usage(11, 1)),
        lambda call: call.stream(text("a"), event({"error": {"message": "Died."}}), DONE),
        lambda call: call.stream(text("a", "stop"), DONE),
    ]
    with mock_api(lambda call: scripts[call.number](call)) as api:
        status, report, errors = bench(api.url, "--json", "--num-prompts", 6)
    assert (status, report["completed"], report["failed"]) == (1, 1, 5)
    assert (report["total_input_tokens"], report["total_output_tokens"]) == (11, 5)
    assert [error["count"] for error in report["errors"]] == [2, 1, 1, 1]
    for words in ("5 of 6 requests", "429: Busy.", "broke", "Died.", "no `usage`", "Fix: Send"):
        assert words in errors


def test_a_failed_warm_up_ends_the_run(bench):
    with mock_api(lambda call: call.respond(400, "Too long.")) as api:
        status, out, errors = bench(api.url, "--num-warmups", 1)
    assert (status, out, len(api.calls)) == (1, "", 1)
    assert "warm-up request failed" in errors and "Too long." in errors


def test_a_run_in_which_nothing_completes_still_reports(bench):
    with refusing_url() as url:
        status, table, errors = bench(url, "--model", "m")
    assert status == 1 and "[server-unreachable] 4 of 4 requests failed" in errors
    assert "Time to first token - - - -" in " ".join(table.split())


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--num-prompts", 0),
        ("--max-concurrency", 0),
        ("--random-input-len", 0),
        ("--random-output-len", -1),
        ("--random-range-ratio", 1),
        ("--request-rate", 0),
        ("--request-rate", "nan"),
        ("--temperature", "nan"),
        ("--timeout", "inf"),
        ("--metric-percentiles", "50,101"),
        ("--metric-percentiles", "p99"),
        ("--host", "127.0.0.1"),
    ],
)
def test_a_bad_flag_is_named_before_any_request(bench, flag, value):
    with mock_api(healthy) as api:
        status, _, errors = bench(api.url, flag, value)
    assert (status, api.calls) == (2, [])
    assert flag in errors


def test_a_role_or_a_finish_reason_alone_is_not_a_token():
    timeline = Timeline()
    chunks = [
        (delta(role="assistant", content=""), 0),
        (delta(reasoning="hmm"), 1),
        (delta(content=""), 2),
        (text("last", "length"), 3),
        (delta("stop"), 3),
        (usage(1, 3), 3),
    ]
    for chunk, tokens in chunks:
        timeline.note(msgspec.json.decode(chunk.removeprefix(b"data: "), type=Chunk))
        assert len(timeline.token_times) == tokens


def test_latencies_match_a_worked_example():
    def timeline(sent, token_times, ended, tokens):
        made = Timeline()
        made.sent, made.token_times, made.ended = sent, token_times, ended
        made.usage = Usage(10, tokens)
        return made

    # The first has two tokens in each later chunk, and the second only its stop token.
    timelines = [timeline(1.0, [1.1, 1.2, 1.5], 1.6, 5), timeline(2.0, [], 2.3, 1)]
    report = summarise(Measurement("m", timelines, seconds=2.0), workload(), [0, 100])
    expected = {
        "p0_ttft_ms": 100,
        "mean_ttft_ms": 200,
        "p100_ttft_ms": 300,
        "p0_itl_ms": 100,
        "p100_itl_ms": 300,
        "mean_tpot_ms": 100,
        "p100_e2el_ms": 600,
        "request_throughput": 1,
        "output_throughput": 3,
        "total_token_throughput": 13,
    }
    assert {key: report[key] for key in expected} == pytest.approx(expected)
    assert report["cached_input_tokens"] is None
