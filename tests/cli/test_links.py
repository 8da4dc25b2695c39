"""`inspan links`, on two CPU ranks."""

import json
from pathlib import Path

import pytest

from inspan.checkpoint.config import Config
from inspan.cli.links.report import as_text, report_of
from inspan.cli.main import main
from inspan.core.protocol.ranks import DeviceFacts, LinkRoute, Rank, RouteAdvice
from inspan.core.settings import Settings
from inspan.diagnosis.probe_messages import DeviceTaken
from inspan.engine.ladder import choose_route
from inspan.engine.ladder.report import LinkReport
from inspan.engine.ladder.verdict import Verdict
from inspan.engine.ladder.verdict_cache import VerdictCache
from inspan.engine.launcher import LocalLauncher
from inspan.families import read_spec
from inspan.worker.probe.facts import device_facts

LLAMA_8B = Path(__file__).parents[2] / "benchmarks/shapes/llama-3.1-8b"


@pytest.mark.skipif(bool(device_facts().gpus), reason="is about a machine without GPUs")
def test_every_transport_is_tested_afresh_and_remembered(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    settings = Settings(model="", tensor_parallel_size=2)
    launcher, facts = LocalLauncher(settings, 0), [device_facts()] * 2
    VerdictCache(settings, launcher.ranks, facts).keep(Verdict.failed(LinkRoute("shm"), "It hung."))

    assert main(["links", str(LLAMA_8B), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [(d["device"], d["fault"]) for d in report["devices"]] == [("cpu", None)] * 2
    rows = {row["name"]: row for row in report["transports"]}
    assert list(rows) == ["shm", "rdma", "tcp", "gloo"]
    for row in (rows["shm"], rows["tcp"], rows["gloo"]):
        assert row["fault"] is None
        assert min(row["latency_us"], row["bandwidth_gb_per_s"], row["ms_per_token"]) > 0

    lines = []
    route, _ = choose_route(launcher, settings, facts, lines.append, RouteAdvice())
    assert (route.transport, lines) == (report["chosen"]["transport"], [])

    rows["rdma"]["fault"] = {"cause": "memlock-limit", "seen": "Too\x1b[2J little.", "fix": "More."}
    text = as_text(report)
    assert f"{rows['tcp']['ms_per_token']:.2f}" in text
    assert "rdma: [memlock-limit] Too\\x1b[2J little.\nFix: More." in text
    assert f"would use {route.transport}" in text


def test_the_cost_per_token_counts_every_all_reduce():
    seconds = {8 << 10: 10e-6, 128 << 10: 160e-6, 2 << 20: 1e-3, 8 << 20: 2e-3}
    rank = Rank(0, "here", "127.0.0.1", "lo", 0, 1)
    devices = DeviceTaken(DeviceFacts(("H100 (sm_90)",), False, {}, {}), None)
    found = LinkReport(
        (rank,) * 2, [devices] * 2, [Verdict(LinkRoute("shm"), None, seconds)], LinkRoute("shm")
    )
    (row,) = report_of(found, read_spec(Config.of_model(LLAMA_8B)))["transports"]
    assert row["ms_per_token"] == pytest.approx(0.65)  # 32 layers, of 4,096 halves each
    assert row["bandwidth_gb_per_s"] == pytest.approx(4.194304)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["-tp", "0"], 2, "--tensor-parallel-size cannot be 0"),
        (["--device-ids", "0,x"], 2, "not a list of GPUs"),
        (["--device-ids", "0,1", "-tp", "3"], 2, "names 2 devices for 3 ranks"),
        (["--distributed-executor-backend", "mpi"], 2, "Use one of"),
        (["/no/such/model"], 1, "[model-not-found]"),
    ],
)
def test_mistakes(flags, status, words, capsys):
    assert main(["links", *flags]) == status
    assert words in capsys.readouterr().err
