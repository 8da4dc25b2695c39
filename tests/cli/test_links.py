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
from inspan.engine.ladder import choose_routes
from inspan.engine.ladder.link_tester import LinkTester
from inspan.engine.ladder.report import Finding, LinkReport, try_every_transport
from inspan.engine.ladder.rungs import members_of
from inspan.engine.ladder.verdict import Verdict
from inspan.engine.ladder.verdict_cache import VerdictCache
from inspan.engine.launcher import LocalLauncher
from inspan.families import read_spec
from inspan.worker.probe.facts import device_facts
from tests.engine.scripted_links import FAST, SLOW, Rig

LLAMA_8B = Path(__file__).parents[2] / "benchmarks/shapes/llama-3.1-8b"


@pytest.mark.skipif(bool(device_facts().gpus), reason="is about a machine without GPUs")
def test_every_transport_is_tested_afresh_and_remembered(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    settings = Settings(model="", tensor_parallel_size=2)
    launcher, facts = LocalLauncher(settings, 0), [device_facts()] * 2
    (members,) = members_of(settings, launcher.ranks, facts)
    VerdictCache(settings, members).keep(Verdict.failed(LinkRoute("shm"), "It hung."))

    assert main(["links", str(LLAMA_8B), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [(d["device"], d["fault"]) for d in report["devices"]] == [("cpu", None)] * 2
    rows = {row["name"]: row for row in report["transports"]}
    assert list(rows) == ["shm", "rdma", "tcp", "gloo"]
    for row in (rows["shm"], rows["tcp"], rows["gloo"]):
        assert row["fault"] is None
        assert min(row["latency_us"], row["bandwidth_gb_per_s"], row["ms_per_token"]) > 0

    lines = []
    route = choose_routes(launcher, settings, facts, lines.append, RouteAdvice())[0][0, 1]
    assert (route.transport, lines) == (report["chosen"]["transport"], [])

    rows["rdma"]["fault"] = {"cause": "memlock-limit", "seen": "Too\x1b[2J little.", "fix": "More."}
    text = as_text(report)
    assert f"{rows['tcp']['ms_per_token']:.2f}" in text
    assert "rdma: [memlock-limit] Too\\x1b[2J little.\nFix: More." in text
    assert f"would use {route.transport}" in text


def test_a_pipeline_is_shown_by_group(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    rig = Rig()
    rig.machines, rig.stages = (0, 0, 1, 1), 2
    rig.script = {"nccl": FAST, "shm": SLOW, "tcp": SLOW, "gloo": SLOW}
    rig.broken = {(group, "nccl"): "memlock-limit" for group in [(0, 2), (1, 3)]}
    launcher, settings, facts = rig.arguments()
    monkeypatch.setattr(LinkTester, "try_rung", rig.probe)
    monkeypatch.setattr(LinkTester, "start", lambda *_: [DeviceTaken(f, None) for f in facts])
    report = report_of(try_every_transport(launcher, settings, print), None)
    assert [(g["ranks"], g["name"]) for g in report["groups"]] == [
        (group, route.name) for group, route in rig.choose_all().items()
    ]
    assert rig.tried == []
    text = as_text(report)
    assert "nccl for ranks (0, 2), (1, 3): [memlock-limit]" in text
    assert text.endswith("use nccl for ranks (0, 1), (2, 3); tcp for ranks (0, 2), (1, 3).")


def test_the_cost_per_token_counts_every_all_reduce():
    seconds = {8 << 10: 10e-6, 128 << 10: 160e-6, 2 << 20: 1e-3, 8 << 20: 2e-3}
    rank = Rank(0, "here", "127.0.0.1", "lo", 0, 1)
    devices = DeviceTaken(DeviceFacts(("H100 (sm_90)",), False, {}, {}), None)
    tested = Finding(Verdict(LinkRoute("shm"), None, seconds), [(0, 1)], is_stage=True)
    found = LinkReport((rank,) * 2, [devices] * 2, [tested], {(0, 1): LinkRoute("shm")})
    (row,) = report_of(found, read_spec(Config.of_model(LLAMA_8B)))["transports"]
    assert row["ms_per_token"] == pytest.approx(0.65)  # 32 layers, of 4,096 halves each
    assert row["bandwidth_gb_per_s"] == pytest.approx(4.194304)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["-tp", "0"], 2, "--tensor-parallel-size cannot be 0"),
        (["--device-ids", "0,x"], 2, "not a list of GPUs"),
        (["--device-ids", "0,1", "-tp", "3"], 2, "names 2 devices for 3 ranks"),
        (["--device-ids", "0,1,2", "-pp", "2"], 2, "names 3 devices for 2 ranks"),
        (["--device-ids", "0,1", "-pp", "0"], 2, "--pipeline-parallel-size cannot be 0"),
        (["--distributed-executor-backend", "mpi"], 2, "Use one of"),
        (["/no/such/model"], 1, "[model-not-found]"),
    ],
)
def test_mistakes(flags, status, words, capsys):
    assert main(["links", *flags]) == status
    assert words in capsys.readouterr().err
