"""The ladder's decisions on machines that we lack, with scripted probes."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from inspan.core.errors import InspanError
from inspan.core.protocol.ranks import LinkRoute, RouteAdvice
from inspan.core.settings import Settings
from inspan.engine.ladder import verdict_cache
from inspan.engine.ladder.link_tester import LinkTester
from inspan.engine.ladder.rungs import chains
from inspan.engine.launcher import LocalLauncher
from tests.engine.scripted_links import CPU, FAST, NO_P2P, NVIDIA, R9700, SIMPLE, SLOW, Rig
from tests.serving import wait_until

KILLED_IN_A_PROBE = """
import os
from inspan.core.protocol.ranks import LinkRoute
from inspan.core.settings import Settings
from inspan.engine.ladder.verdict_cache import VerdictCache, cache_folder
with VerdictCache(Settings(model=""), [], []).risking(LinkRoute("nccl")):
    print(len(list(cache_folder().rglob("*.json"))), flush=True)
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def rig(tmp_path, monkeypatch):
    rig = Rig()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(LinkTester, "try_rung", rig.probe)
    return rig


@pytest.mark.parametrize(
    ("nccl", "expected"),
    [
        (SLOW, LinkRoute("shm", True)),
        ((0.5, 1, 1, 1), LinkRoute("nccl")),
        ((9, 9, 1, 1), LinkRoute("shm", True, bulk=LinkRoute("nccl"), bulk_bytes=512 << 10)),
        ((9, 1, 9, 1), LinkRoute("shm", True, bulk=LinkRoute("nccl"), bulk_bytes=4 << 20)),
        ((9, 9, 9, 3.9), LinkRoute("shm", True)),
        ((0.5, 9, 9, 9), LinkRoute("nccl", bulk=LinkRoute("shm", True), bulk_bytes=32 << 10)),
    ],
)
def test_the_faster_one_wins_for_each_size(rig, nccl, expected):
    rig.script = {"in-graph shm": FAST, "nccl": nccl}
    assert rig.choose() == expected
    assert rig.tried == ["in-graph shm", "nccl"]


def test_the_cure_names_the_cause(rig):
    rig.script = {"shm": SLOW, NO_P2P: FAST}
    assert rig.choose() == LinkRoute("nccl", environment={"NCCL_P2P_DISABLE": "1"})
    assert rig.tried == ["in-graph shm", "shm", "nccl", SIMPLE, NO_P2P]
    assert any(line.startswith("Not using nccl: [p2p-broken] It hung.") for line in rig.lines)
    assert rig.lines[-1] == f"Using {NO_P2P}."
    told = {r.name: r.fault.cause if r.fault else r.is_chosen for r in rig.results}
    assert (told["shm"], told["nccl"], told[NO_P2P]) == (False, "p2p-broken", True)


def test_the_users_nccl_variables_are_never_changed(rig):
    variables = {"NCCL_PROTO": "LL", "NCCL_P2P_DISABLE": "0", "HSA_ENABLE_IPC_MODE_LEGACY": "1"}
    rig.facts, rig.script = replace(R9700, variables=variables), {"in-graph shm": FAST}
    rig.choose()
    assert rig.tried[1:] == ["nccl", "nccl with HSA_ENABLE_IPC_MODE_LEGACY=0"]


@pytest.mark.parametrize("version", ["2.27.7", "2.30.4"])
def test_a_build_with_a_known_race_starts_on_its_cure(rig, version):
    rig.facts = replace(R9700, versions={"collectives": f"{version} (librccl.so.1)"})
    rig.script = {"nccl": FAST, SIMPLE: FAST}
    assert rig.choose(transport="nccl").environment == {"NCCL_PROTO": "Simple"}
    assert rig.tried == [SIMPLE]
    assert "[collective-library-bug] RCCL 2.27.7" in rig.lines[1]


def test_two_machines_skip_what_nothing_can_cure(rig):
    rig.machines = (0, 1)
    rig.script = {
        "in-graph rdma": "memlock-limit",
        "in-graph tcp": SLOW,
        "nccl": "gpu-arch-missing",
    }
    assert rig.choose() == LinkRoute("tcp", True)
    assert rig.tried == list(rig.script)


def test_rdma_stays_off_where_the_user_turned_it_off(rig):
    rig.machines, rig.facts = (0, 1), replace(CPU, variables={"NCCL_IB_DISABLE": "1"})
    rig.script = {"rdma": FAST, "tcp": SLOW}
    assert rig.choose() == LinkRoute("tcp")
    assert "rdma" not in rig.tried


def test_without_the_custom_all_reduce_the_library_comes_first(rig):
    rig.script = {"in-graph shm": FAST, "shm": FAST, "nccl": SLOW}
    assert rig.choose(disable_custom_all_reduce=True) == LinkRoute("nccl")
    assert rig.choose(disable_custom_all_reduce=True, transport="shm") == LinkRoute("shm")


@pytest.mark.parametrize(("transport", "machines"), [("nccl", (0, 0)), ("shm", (0, 1))])
def test_an_impossible_transport_is_bad_usage(rig, transport, machines):
    rig.facts, rig.machines = CPU, machines
    with pytest.raises(InspanError, match=rf"\[bad-setting\] --transport {transport} needs"):
        rig.choose(transport=transport)


def test_avoided_rungs_are_used_only_when_nothing_is_left_and_are_not_remembered(rig):
    rig.facts, rig.script = CPU, {"shm": (1, 99, 99, 99), "tcp": SLOW, "gloo": SLOW}
    first = rig.choose()
    assert (first.transport, first.bulk) == ("shm", LinkRoute("gloo"))
    assert rig.choose(RouteAdvice(first.rungs)) == LinkRoute("tcp")
    assert rig.lines[1].startswith("Not using shm: [transport-broken] It broke down")
    assert rig.choose(RouteAdvice((*first.rungs, LinkRoute("tcp")))) == first
    assert rig.choose(RouteAdvice(wants_plainest=True)) == LinkRoute("tcp")
    assert (rig.choose(), rig.tried) == (first, [])


def test_a_retest_during_an_outage_costs_the_fast_rung_no_later_start(rig):
    rig.machines, rig.script = (0, 1), {"in-graph rdma": FAST, "tcp": SLOW}
    fast = rig.choose()
    del rig.script["in-graph rdma"]
    assert rig.choose() == fast  # the remembered pass
    assert rig.choose(RouteAdvice(retest=fast.rungs)) == LinkRoute("tcp")
    rig.script["in-graph rdma"] = FAST
    assert rig.choose() == fast


@pytest.mark.parametrize(
    ("machines", "rung"), [((0, 0), "in-graph shm"), ((0, 1), "in-graph rdma")]
)
def test_a_failure_lasts_until_forgotten_but_between_machines_for_a_day(
    rig, tmp_path, machines, rung
):
    rig.machines, rig.script = machines, {"nccl": SLOW}
    rig.choose()
    rig.script[rung] = FAST
    assert rig.choose() == LinkRoute("nccl")
    for path in tmp_path.rglob("*.json"):
        os.utime(path, (0, time.time() - 86500))
    assert (rig.choose().name == rung) == (machines == (0, 1))
    verdict_cache.forget_failures()
    assert rig.choose().name == rung


def test_remembered_failures_never_refuse_a_start(rig):
    with pytest.raises(InspanError):
        rig.choose(transport="tcp")
    assert rig.tried == ["in-graph tcp", "tcp"]
    rig.script = {"tcp": SLOW}
    assert rig.choose(transport="tcp") == LinkRoute("tcp")


@pytest.mark.parametrize(
    "change", [{"variables": {"NCCL_ALGO": "Ring"}}, {"system": {"driver": "9"}}, {"gpus": ("A",)}]
)
def test_another_machine_is_tested_anew(rig, change):
    rig.script = {"in-graph shm": FAST, "nccl": SLOW}
    rig.choose(), rig.choose()
    assert (rig.tried, rig.lines) == ([], [])
    rig.facts = replace(NVIDIA, **change)
    rig.choose()
    assert rig.tried == list(rig.script)


@pytest.mark.parametrize("content", [b"", b"\xff{", b'{"verdict": {"route": {}}}', None])
def test_a_damaged_or_unwritable_cache_costs_only_time(rig, tmp_path, monkeypatch, content):
    rig.script = {"in-graph shm": FAST, "nccl": SLOW}
    route = rig.choose()
    for path in tmp_path.rglob("*.json"):
        path.write_bytes(content or b"")
    if content is None:
        monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # a file, which even root cannot fill
    assert rig.choose() == route
    assert rig.tried == list(rig.script)


@pytest.mark.parametrize("rebooted", [True, False])
def test_an_unfinished_probe_counts_only_if_the_machine_went_down(
    rig, tmp_path, monkeypatch, rebooted
):
    on_disk = {}

    def freeze():
        on_disk.update({path: path.read_bytes() for path in tmp_path.rglob("*.json")})
        raise KeyboardInterrupt

    rig.script = {"nccl": freeze}
    with pytest.raises(KeyboardInterrupt):
        rig.choose(transport="nccl")
    assert not list(tmp_path.rglob("*.json"))
    for path, content in on_disk.items():
        path.write_bytes(content)
    if rebooted:
        monkeypatch.setattr(verdict_cache, "_boot", lambda: "another")
    rig.script = {"nccl": FAST, SIMPLE: FAST}
    rig.choose(transport="nccl")
    assert rig.tried == [SIMPLE if rebooted else "nccl"]


def test_a_probe_that_is_killed_leaves_no_word_of_a_frozen_machine(rig, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_A_PROBE], capture_output=True)
    assert (killed.returncode, killed.stdout) == (-9, b"1\n")
    wait_until(lambda: not list(tmp_path.rglob("*.json")), "the note to go", seconds=10)


def test_verdicts_that_the_first_release_stored_are_believed(rig, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("stored"), tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(verdict_cache, "__version__", "0.1.0")
    rig.facts = CPU
    assert (rig.choose(), rig.tried) == (LinkRoute("tcp"), ["gloo"])


@pytest.mark.parametrize(
    ("facts", "tp", "cpu_stages", "first_rungs"),
    [
        ([NVIDIA, R9700], 2, 0, ["in-graph shm", "gloo"]),
        ([NVIDIA, NVIDIA, R9700, R9700], 2, 0, ["in-graph shm", "nccl"]),
        ([CPU, NVIDIA], 1, 1, ["shm", "gloo"]),
        ([CPU, NVIDIA, NVIDIA], 1, 1, ["shm", "nccl"]),
        ([CPU, CPU, NVIDIA, NVIDIA], 2, 1, ["in-graph shm", "nccl"]),
    ],
)
def test_the_vendors_library_is_tried_if_any_group_can_use_it(facts, tp, cpu_stages, first_rungs):
    sizes = {"tensor_parallel_size": tp, "pipeline_parallel_size": len(facts) // tp}
    settings = Settings(model="", cpu_stages=cpu_stages, **sizes)
    ranks = LocalLauncher(settings, 0).ranks
    assert [chain[0].name for chain in chains(settings, ranks, facts)] == first_rungs
    if "nccl" not in first_rungs:
        with pytest.raises(InspanError, match="one vendor"):
            chains(replace(settings, transport="nccl"), ranks, facts)
