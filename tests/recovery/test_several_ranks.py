import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.caches import empty_but_for_c_kernels
from tests.recovery.sabotage.sitecustomize import Trigger
from tests.recovery.support import (
    assert_stream_survives,
    complete,
    fragile_server,
    pids,
    restarting,
    streamed_text,
    text_of,
)
from tests.serving import is_alive, wait_until

SIGNALS = [(0, signal.SIGKILL), (1, signal.SIGSTOP)]


class TestTensorParallel:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("tensor")
        cache = empty_but_for_c_kernels(folder)
        with fragile_server(folder, "-tp", 2, XDG_CACHE_HOME=cache) as server:
            yield server

    @pytest.mark.parametrize("rank, number", SIGNALS)
    def test_a_signal_changes_no_text_and_no_transport(self, server, rank, number):
        transport = server.status()["replicas"][0]["transport"]
        assert_stream_survives(server, rank, number)
        assert server.status()["replicas"][0]["transport"] == transport

    def test_the_stuck_rank_is_named_and_not_the_one_that_waits(self, server):
        with restarting(server) as incident:
            assert complete(server, [Trigger.HANG_LAST_RANK, 1], 3).usage.completion_tokens == 3
        assert (incident["cause"], incident["rank"]) == ("worker-stalled", 1)
        assert "in hang_here" in incident["stack"] and "at step" in incident["phase"]
        assert incident["remedy"] == ""

    def test_a_stall_inside_a_collective_tests_the_transport_again(self, server):
        with restarting(server) as incident:
            assert complete(server, [Trigger.HANG_COLLECTIVE, 1], 3).usage.completion_tokens == 3
        assert incident["rank"] is None and "in collective" in incident["phase"]
        assert incident["remedy"] == "Testing the transport again."
        assert server.log.count("Testing the links") == 2

    def test_a_killed_front_leaves_no_process_and_no_shared_memory(self, server):
        processes = server.descendants()
        files = {part.path for process in processes for part in process.memory_maps()}
        server.process.kill()
        wait_until(lambda: not any(map(is_alive, processes)), "the processes to end", seconds=10)
        assert not [file for file in files if file.startswith("/dev/shm") and Path(file).exists()]


class TestPipelineParallel:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("pipeline")
        with fragile_server(folder, "-pp", 2, "--transport", "shm") as server:
            yield server

    def test_both_stages_work_at_once(self, server):
        complete(server, max_tokens=40, n=4)
        first, second = (np.loadtxt(server.folder / f"stage{stage}") for stage in (0, 1))
        overlaps = (first[:, :1] < second[:, 1]) & (second[:, 0] < first[:, 1:])
        assert overlaps.any(axis=1).sum() >= 10

    @pytest.mark.parametrize("rank, number", [(1, signal.SIGKILL), (0, signal.SIGSTOP)])
    def test_a_signal_changes_no_text(self, server, rank, number):
        assert_stream_survives(server, rank, number)


class TestReplicas:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        with fragile_server(tmp_path_factory.mktemp("replicas")) as server:
            yield server

    @staticmethod
    def scale(server, count):
        reply = server.http.post("/scale_elastic_ep", json={"new_data_parallel_size": count})
        assert reply.status_code == 200, reply.text
        assert server.http.post("/is_scaling_elastic_ep").json() == {"is_scaling_elastic_ep": False}
        assert [replica["state"] for replica in server.status()["replicas"]] == ["ready"] * count

    def test_scaling_up_and_down_under_load_loses_nothing(self, server):
        undisturbed, done = text_of(server), threading.Event()

        def keep_asking():
            texts = {text_of(server)}
            while not done.is_set():
                texts.add(text_of(server))
            return texts

        def second_is_busy():
            return server.status()["replicas"][1]["occupancy"]["running"]

        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(keep_asking) for _ in range(4)]
            try:
                self.scale(server, 2)
                wait_until(second_is_busy, "the new replica to get work")
                processes = set(server.descendants())
                self.scale(server, 1)
            finally:
                done.set()
        assert [client.result() for client in clients] == [{undisturbed}] * 4
        assert sum(not is_alive(process) for process in processes) == 2
        assert server.status()["restarts"] == 0

    def test_a_prompt_returns_to_its_cache_and_a_dead_replicas_work_moves(self, server):
        self.scale(server, 2)
        prompt, undisturbed = list(range(100, 400)), text_of(server)
        with complete(server, max_tokens=4000, stream=True):  # sends the prompt to the second
            complete(server, prompt, 1)
        assert complete(server, prompt, 1).usage.prompt_tokens_details.cached_tokens >= 256

        def kill_the_first():
            os.kill(pids(server)[0], signal.SIGKILL)
            wait_until(lambda: server.status()["restarts"], "the incident")
            assert server.http.get("/health").status_code == 200

        assert streamed_text(server, kill_the_first) == undisturbed

    def test_no_replicas_is_refused(self, server):
        reply = server.http.post("/scale_elastic_ep", json={"new_data_parallel_size": 0})
        assert reply.status_code == 400
