"""Weights and finished pages outlive workers and engines, and a spare takes over."""

import os
import re
import signal
import struct
from pathlib import Path

import psutil
import pytest

from inspan import LLM, SamplingParams
from inspan.front.replicas.keeping import Keeping
from tests.recovery.sabotage.sitecustomize import Trigger
from tests.recovery.support import (
    complete,
    fragile_server,
    pids,
    ready_spare,
    restarting,
    streamed_text,
    text_of,
)
from tests.serving import is_alive, wait_until, write_tiny_model

FLAGS = "--keeper", "--enable-sleep-mode"
PROMPT = list(range(1000, 1100))
PAGED = 96  # of its tokens


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with fragile_server(tmp_path_factory.mktemp("kept"), *FLAGS, stall_timeout=None) as server:
        server.undisturbed = text_of(server, PROMPT, 60)
        yield server
        everyone = server.descendants()
        server.process.kill()
    wait_until(lambda: not any(map(is_alive, everyone)), "every process to end with the front")


def replica(server):
    return server.status()["replicas"][0]


def cached_tokens(server):
    reply = complete(server, PROMPT, 60)
    assert reply.choices[0].text == server.undisturbed
    return reply.usage.prompt_tokens_details.cached_tokens


def assert_stream_survives(server, victim, number):
    with restarting(server) as incident:
        kill = lambda: os.kill(victim, number)  # noqa: E731
        assert streamed_text(server, kill, prompt=PROMPT, max_tokens=60) == server.undisturbed
    return incident


@pytest.mark.parametrize(
    ("who", "number"),
    [("worker", signal.SIGKILL), ("worker", signal.SIGSTOP), ("engine", signal.SIGKILL)],
)
def test_the_spare_takes_over_with_the_cache(server, who, number):
    spare, other = ready_spare(server), [2000 + number, 2000 + len(who), *PROMPT]
    complete(server, other, 1)
    victim = pids(server)[0] if who == "worker" else replica(server)["engine_pid"]
    incident = assert_stream_survives(server, victim, number)
    assert pids(server) == spare["worker_pids"] and incident["pid"] == victim
    assert "for 25 s" not in incident["seen"]
    assert complete(server, other, 1).usage.prompt_tokens_details.cached_tokens == PAGED


def test_the_cache_is_dropped_after_a_crash_that_may_have_written_to_it(server):
    spare = ready_spare(server)
    assert cached_tokens(server) == PAGED
    with restarting(server):
        complete(server, [Trigger.WRITE_ANYWHERE, 1], 3)
    assert pids(server) == spare["worker_pids"] and cached_tokens(server) == 0


def test_a_lost_spare_is_no_incident_and_the_cache_survives_without_it(server):
    (spare,), restarts = ready_spare(server)["worker_pids"], server.status()["restarts"]
    os.kill(spare, signal.SIGKILL)
    wait_until(lambda: "Replacing the spare. [worker-died]" in server.log, "the line")
    with restarting(server):
        os.kill(pids(server)[0], signal.SIGKILL)
        assert cached_tokens(server) == PAGED
    assert server.status()["restarts"] == restarts + 1


def test_a_sleep_keeps_the_workers_and_the_pages_and_frees_the_spare(server):
    (spare,), workers = ready_spare(server)["worker_pids"], pids(server)
    assert cached_tokens(server) == PAGED
    server.http.post("/sleep").raise_for_status()
    assert not psutil.pid_exists(spare)
    server.http.post("/wake_up").raise_for_status()
    assert pids(server) == workers and cached_tokens(server) == PAGED


def test_the_hosts_tier_outlives_a_killed_worker_but_not_a_crash(server):
    def loaded():
        line = r'inspan:kv_tier_moved_bytes_total{.*way="load"} (.*)'
        return float(re.findall(line, server.http.get("/metrics").text)[0])

    other = [3000, *PROMPT]
    complete(server, other, 1)
    for route in ("/sleep", "/wake_up"):
        server.http.post(route).raise_for_status()
    ready_spare(server)
    with restarting(server):
        before = loaded()
        os.kill(pids(server)[0], signal.SIGKILL)
        assert cached_tokens(server) == PAGED and loaded() > before
    with restarting(server):
        os.kill(pids(server)[0], signal.SIGSEGV)
        assert complete(server, other, 1).usage.prompt_tokens_details.cached_tokens == 0


def test_weights_that_have_changed_are_loaded_again(server):
    ready_spare(server)
    (keeper,) = replica(server)["keeper_pids"]
    for file in Path(f"/proc/{keeper}/fd").iterdir():
        if "memfd:" in str(file.readlink()):
            with file.open("r+b") as memory:
                memory.write(bytes(4096))
    with restarting(server, times=2) as incident:
        complete(server, [Trigger.SPIN_KERNEL, 1], 3)
    assert "no longer those that were loaded" in incident["seen"]
    assert "for 25 s" not in server.status()["incidents"][-2]["seen"]
    assert cached_tokens(server) == 0 and not psutil.pid_exists(keeper)


def test_without_its_keeper_a_replica_uses_its_spare_and_then_loads_again(server):
    spare, (keeper,) = ready_spare(server), replica(server)["keeper_pids"]
    os.kill(keeper, signal.SIGKILL)
    wait_until(lambda: f"The keeper (pid {keeper}) has ended" in server.log, "the line")
    assert_stream_survives(server, pids(server)[0], signal.SIGKILL)
    assert pids(server) == spare["worker_pids"] and replica(server)["spare"]["state"] == "none"
    assert_stream_survives(server, pids(server)[0], signal.SIGKILL)
    assert replica(server)["keeper_pids"] not in ([], [keeper])


def test_where_sharing_fails_a_line_says_so_and_the_server_works(tmp_path):
    with fragile_server(tmp_path, "--keeper", SABOTAGE_SHARING="1") as server:
        assert "cannot share this device's memory: the process that tried it exited" in server.log
        assert complete(server, max_tokens=3).usage.completion_tokens == 3
        assert (replica(server)["keeper_pids"], replica(server)["spare"]["state"]) == ([], "none")


def test_a_server_that_a_crash_ends_leaves_no_doubtful_page_on_disk(tmp_path):
    def dates():
        index = b"".join(file.read_bytes() for file in tmp_path.glob("kv/*/*.index"))
        return [date for (date,) in struct.iter_unpack("<32xQ4x", index) if date]

    flags = "--kv-disk-dir", tmp_path / "kv", "--max-restarts", 0
    with fragile_server(tmp_path, *flags) as server:
        complete(server, PROMPT, 1)
        wait_until(dates, "the writes")
        os.kill(pids(server)[0], signal.SIGSEGV)
        assert server.wait_for_exit() == 1
    assert not dates()


def test_a_sleep_without_room_ends_the_workers_and_keeps_the_keeper(tmp_path, monkeypatch):
    monkeypatch.setattr(Keeping, "may_park", lambda _: False)
    settings = {"load_format": "dummy", "max_model_len": 64, "num_gpu_blocks_override": 8}
    params = SamplingParams(temperature=0, max_tokens=4)
    with LLM(write_tiny_model(tmp_path), **settings, enable_sleep_mode=True) as llm:
        (replica,) = llm._front.replicas
        before, keepers = llm.generate("Hi", params), replica.keeping.describe()["keeper_pids"]
        worker = psutil.Process(replica.ready.workers[0].pid)
        llm.sleep()
        files = Path(f"/proc/{keepers[0]}/fd").iterdir()
        blocks = sum(file.stat().st_blocks for file in files if "memfd" in str(file.readlink()))
        assert not is_alive(worker) and blocks * 512 < 1 << 20  # the pages of the host's tier
        llm.wake_up()
        assert replica.keeping.describe()["keeper_pids"] == keepers
        assert llm.generate("Hi", params)[0].outputs[0].text == before[0].outputs[0].text
