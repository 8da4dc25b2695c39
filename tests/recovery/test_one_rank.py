import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.recovery.sabotage.sitecustomize import Trigger
from tests.recovery.support import (
    STREAM_TOKENS,
    assert_stream_survives,
    complete,
    fragile_server,
    pids,
    restarting,
    streamed_text,
    text_of,
)
from tests.serving import wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with fragile_server(tmp_path_factory.mktemp("one")) as server:
        yield server


def test_a_killed_worker_is_a_pause_in_the_stream_and_an_incident_file(server):
    incident = assert_stream_survives(server, 0, signal.SIGKILL)
    assert incident["cause"] == "worker-died" and "signal 9" in incident["seen"]
    file = max(server.folder.glob("inspan/incidents/*.json"))
    assert file.stat().st_mode & 0o777 == 0o600
    saved = json.loads(file.read_text())
    assert saved["version"] == 1 and incident.items() <= saved.items()


def test_through_a_freeze_health_is_truthful_and_requests_wait(server):
    undisturbed = text_of(server, max_tokens=5)
    body = {"prompt": "Hi", "max_tokens": STREAM_TOKENS, "ignore_eos": True, "stream": True}
    with (
        restarting(server) as incident,
        server.http.stream("POST", "/v1/completions", json=body) as reply,
    ):
        lines = reply.iter_lines()
        next(lines)
        os.kill(pids(server)[0], signal.SIGSTOP)
        assert server.http.get("/health").status_code == 503  # answered once the stall is declared
        assert server.http.get("/live").json() == {"state": "recovering"}
        assert text_of(server, max_tokens=5) == undisturbed
        rest = [line for line in lines if line]
    assert ": keep-alive" in rest and rest[-1] == "data: [DONE]"
    assert incident["cause"] == "worker-stalled" and "is stopped" in incident["stack"]
    assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_engine_is_replaced(server, number):
    undisturbed, engine = text_of(server), server.status()["replicas"][0]["engine_pid"]
    with restarting(server) as incident:
        assert streamed_text(server, lambda: os.kill(engine, number)) == undisturbed
    assert (incident["cause"], incident["pid"]) == ("engine-died", engine)


def test_an_engine_that_is_stuck_but_still_beats_is_replaced(server):
    with restarting(server) as incident:
        assert complete(server, [Trigger.HANG_ENGINE, 1], 3).usage.completion_tokens == 3
    assert incident["cause"] == "engine-died" and "in hang_here" in incident["stack"]


def test_a_worker_that_freezes_while_idle_is_found(server):
    (old,) = pids(server)
    with restarting(server):
        os.kill(old, signal.SIGSTOP)
        wait_until(lambda: pids(server) not in ([old], []), "a new worker")


def test_a_request_that_keeps_killing_workers_fails_alone(server):
    undisturbed = text_of(server)

    def send_poison():
        with pytest.raises(openai.InternalServerError, match=r"request-failed.*status 13"):
            complete(server, [Trigger.ALWAYS_CRASH, 1])

    with restarting(server, times=4):  # three beside the stream, and the last alone
        assert streamed_text(server, send_poison) == undisturbed
        wait_until(lambda: pids(server), "the last restart")


def test_running_out_of_memory_shrinks_the_step(server):
    before = server.status()["replicas"][0]["capacity"]["max_num_batched_tokens"]
    with restarting(server) as incident:
        assert complete(server, [Trigger.OUT_OF_MEMORY, 1], 3).usage.completion_tokens == 3
    assert incident["cause"] == "gpu-out-of-memory"
    assert f"--max-num-batched-tokens {before // 2}" in incident["remedy"]
    assert incident["remedy"] in server.log
    assert server.status()["replicas"][0]["capacity"]["max_num_batched_tokens"] == before // 2


def test_nan_logits_fail_the_request_and_make_no_text(server):
    with pytest.raises(openai.APIError, match="nan-logits"):
        next(complete(server, [Trigger.NAN, 1], stream=True))


def test_sigterm_lets_open_requests_end_and_refuses_new_ones(tmp_path):
    def terminate():
        server.process.terminate()
        wait_until(lambda: "Waiting up to" in server.log, "the drain")
        assert server.http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 503

    with fragile_server(tmp_path) as server:
        undisturbed = text_of(server, max_tokens=300)
        assert streamed_text(server, terminate, max_tokens=300) == undisturbed
        assert server.wait_for_exit() == 0


@pytest.mark.parametrize("flags, signals", [([], 2), (["--shutdown-timeout", "0.5"], 1)])
def test_a_drain_ends_at_its_deadline_or_a_second_signal(tmp_path, flags, signals):
    def terminate():
        for _ in range(signals):
            server.process.terminate()
            wait_until(lambda: "Waiting up to" in server.log, "the drain")

    with fragile_server(tmp_path, *flags) as server:
        with pytest.raises(openai.APIError, match="shut-down"):
            streamed_text(server, terminate, max_tokens=4000)
        assert server.wait_for_exit() == 0


def test_once_the_restarts_are_used_up_it_tells_every_request_and_exits(tmp_path):
    with ThreadPoolExecutor() as pool, fragile_server(tmp_path, "--max-restarts", "1") as server:
        whole = pool.submit(complete, server, max_tokens=4000)
        stream = complete(server, max_tokens=4000, stream=True)
        for _ in range(2):
            wait_until(lambda: server.occupancy()["running"] == 2, "both requests to run")
            (victim,) = pids(server)
            os.kill(victim, signal.SIGKILL)
            wait_until(lambda pid=victim: f"pid {pid}" in server.log, "the incident")
        with pytest.raises(openai.APIError, match=r"worker-died.*--max-restarts"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match="worker-died"):
            whole.result(timeout=30)
        assert server.wait_for_exit() == 1
        assert "Traceback" not in server.log
