"""The ladder with real probe processes, on transports that are really made to fail."""

import os
from pathlib import Path

import psutil
import pytest
import torch
import transformers

from inspan.core.errors import InspanError
from inspan.core.protocol.ranks import DeviceFacts, LinkRoute, RouteAdvice
from inspan.core.settings import Settings
from inspan.engine.ladder import choose_routes, link_tester
from inspan.engine.launcher import LocalLauncher
from tests.caches import empty_but_for_c_kernels
from tests.public_surface import keys_in, pinned
from tests.serving import serving, write_tiny_model

SABOTAGE = Path(__file__).parents[1] / "transport/sabotage"


class CountingLauncher(LocalLauncher):
    def __init__(self, settings):
        super().__init__(settings, 0)
        self.groups = []

    def start(self, *arguments):
        self.groups.append(super().start(*arguments))
        return self.groups[-1]


@pytest.fixture
def sabotage(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", empty_but_for_c_kernels(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(SABOTAGE), prepend=os.pathsep)
    return lambda faults: monkeypatch.setenv("SABOTAGE", faults)


def choose(**flags):
    settings = Settings(model="", **{"tensor_parallel_size": 2} | flags)
    launcher, lines = CountingLauncher(settings), []
    facts = [DeviceFacts((), False, {}, {})] * settings.replica_size
    try:
        routes, _ = choose_routes(launcher, settings, facts, lines.append, RouteAdvice())
    finally:
        assert not any(psutil.pid_exists(one.pid) for group in launcher.groups for one in group)
    (route,) = routes.values()
    return route, [line for line in lines if line.startswith("Not using")], len(launcher.groups)


def test_one_group_tests_every_healthy_rung_of_a_pipeline(sabotage):
    route, rejections, groups = choose(tensor_parallel_size=1, pipeline_parallel_size=2)
    assert route.transport in ("shm", "gloo")
    assert (rejections, groups) == ([], 1)


def test_a_crash_and_a_wrong_sum_are_named_and_remembered(sabotage):
    sabotage("shm=crash,gloo=wrong")
    route, rejections, groups = choose()
    assert (route, groups) == (LinkRoute("tcp"), 2)
    crashed, wrong = rejections
    assert crashed.startswith("Not using shm: [transport-broken] It crashed while adding")
    assert "rank 1" in crashed and "signal 9" in crashed
    assert "gloo: [collective-library-bug] Rank 1 got a wrong sum of 2097152 bytes" in wrong
    assert "inspan links" in wrong
    assert choose() == (route, rejections, 0)


def test_a_forced_transport_that_hangs_is_an_error(sabotage, monkeypatch):
    sabotage("tcp=hang")
    monkeypatch.setattr(link_tester, "STEP_SECONDS", 3)
    with pytest.raises(InspanError, match=r"--transport tcp does not work here.\s+tcp.* It hung"):
        choose(transport="tcp", stall_timeout=1)


def test_the_server_comes_up_past_a_rung_that_hangs(sabotage, tmp_path):
    sabotage("shm=hang,gloo=wrong")
    with serving(write_tiny_model(tmp_path), "--load-format", "dummy", "-tp", 2) as server:
        assert server.status()["replicas"][0]["transport"] == "tcp"
        reply = server.http.post(
            "/v1/completions", json={"prompt": "Hi", "max_tokens": 3, "ignore_eos": True}
        )
        assert reply.json()["usage"]["completion_tokens"] == 3
        assert "Not using shm: [transport-broken] It hung for 10 s" in " ".join(server.log.split())


def test_a_remembered_transport_that_now_fails_to_connect_is_tested_again(sabotage, tmp_path):
    def start():
        with serving(write_tiny_model(tmp_path), "--load-format", "dummy", "-tp", 2) as server:
            status = server.status()
            return status["replicas"][0]["transport"], status["restarts"]

    sabotage("gloo=wrong")
    assert start() == ("shm", 0)
    sabotage("gloo=wrong,shm=refuse")
    assert start() == ("tcp", 1)


def test_each_group_of_two_machines_has_its_own_route_and_loses_it_alone(
    sabotage, tmp_path, monkeypatch
):
    sabotage("gloo=refuse")  # or a busy machine's timings could choose it
    monkeypatch.setenv("SABOTAGE_MACHINES", "0011")
    monkeypatch.setenv("SABOTAGE_CUT", str(cut := tmp_path / "cut"))
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    folder, prompt = write_tiny_model(tmp_path), list(range(100, 120))
    config = transformers.AutoConfig.from_pretrained(folder, initializer_range=0.2)
    torch.manual_seed(0)
    reference = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    reference.save_pretrained(folder)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)

    def transports():
        body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
        reply = server.http.post("/v1/completions", json=body, timeout=120).json()
        assert reply["choices"][0]["token_ids"] == expected[0, len(prompt) :].tolist()
        return {tuple(g["ranks"]): g["transport"] for g in server.status()["replicas"][0]["groups"]}

    with serving(folder, "-tp", 2, "-pp", 2, "--dtype", "float32") as server:
        routes = {(0, 1): "shm", (2, 3): "shm", (0, 2): "tcp", (1, 3): "tcp"}
        assert transports() == routes
        log = " ".join(server.log.split())
        assert "Using shm for ranks (0, 1), (2, 3); tcp for ranks (0, 2), (1, 3)." in log
        assert "joined by shm and tcp" in log

        cut.write_text("(2, 3)")
        assert transports() == routes | {(2, 3): "tcp"}
        (incident,) = server.status()["incidents"]
        assert incident["remedy"] == "Testing the transport again for ranks (2, 3)."
        assert [g["ranks"] for g in incident["groups"] if g["is_involved"]] == [[2, 3]]
        assert {key for key in pinned("status") if "groups" in key} <= keys_in(server.status())
