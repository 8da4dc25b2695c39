"""The ladder's decisions on machines that we lack, with scripted probes."""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from inspan.core.errors import InspanError
from inspan.core.protocol.ranks import LinkRoute, RouteAdvice, environments_of, groups_of
from inspan.engine.ladder import verdict_cache
from inspan.engine.ladder.link_tester import LinkTester
from tests.engine.scripted_links import CPU, FAST, NO_P2P, NVIDIA, R9700, SIMPLE, SLOW, Rig
from tests.serving import wait_until

KILLED_IN_A_PROBE = """
import os
from inspan.core.protocol.ranks import LinkRoute
from inspan.core.settings import Settings
from inspan.engine.ladder.rungs import Members
from inspan.engine.ladder.verdict_cache import VerdictCache, cache_folder
with VerdictCache(Settings(model=""), Members((), [], [], True, False)).risking(LinkRoute("nccl")):
    print(len(list(cache_folder().rglob("*.json"))), flush=True)
    os.kill(os.getpid(), 9)
"""


def of_both(*rungs):
    return tuple(((0, 1), rung) for rung in rungs)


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
    assert rig.choose(RouteAdvice(of_both(*first.rungs))) == LinkRoute("tcp")
    assert rig.lines[1].startswith("Not using shm: [transport-broken] It broke down")
    assert rig.choose(RouteAdvice(of_both(*first.rungs, LinkRoute("tcp")))) == first
    assert rig.choose(RouteAdvice(plainest=((0, 1),))) == LinkRoute("tcp")
    assert (rig.choose(), rig.tried) == (first, [])


def test_a_retest_during_an_outage_costs_the_fast_rung_no_later_start(rig):
    rig.machines, rig.script = (0, 1), {"in-graph rdma": FAST, "tcp": SLOW}
    fast = rig.choose()
    del rig.script["in-graph rdma"]
    assert rig.choose() == fast  # the remembered pass
    assert rig.choose(RouteAdvice(retest=of_both(*fast.rungs))) == LinkRoute("tcp")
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


@pytest.fixture
def cluster(rig):
    """-tp 2 -pp 2, with a machine for each stage. Its groups: (0, 1), (2, 3), (0, 2), (1, 3)."""
    rig.machines, rig.stages = (0, 0, 1, 1), 2
    rig.script = {"nccl": FAST, SIMPLE: FAST, NO_P2P: FAST, "shm": SLOW, "tcp": SLOW}
    return rig


def names(routes):
    return [route.name for route in routes.values()]


@pytest.mark.parametrize(
    ("facts", "stages", "expected"),
    [
        ([NVIDIA, R9700], 1, ["shm"]),
        ([NVIDIA, NVIDIA, R9700, R9700], 2, ["nccl", SIMPLE, "shm", "shm"]),
        ([CPU, NVIDIA], 2, ["shm"]),
        ([CPU, NVIDIA, NVIDIA], 3, ["shm", "nccl"]),
        ([CPU, CPU, NVIDIA, NVIDIA], 2, ["shm", "nccl", "shm", "shm"]),
        ([NVIDIA] * 3 + [replace(NVIDIA, versions={})], 2, ["nccl", "shm", "nccl", "shm"]),
    ],
)
def test_the_library_is_for_the_groups_that_share_one(cluster, facts, stages, expected):
    cluster.facts, cluster.machines, cluster.stages = facts, (0,) * len(facts), stages
    assert names(cluster.choose_all()) == expected
    if "nccl" not in expected:
        with pytest.raises(InspanError, match="one vendor"):
            cluster.choose_all(transport="nccl")
        return
    routes = cluster.choose_all(transport="nccl")
    assert names(routes) == expected
    without = ", ".join(str(group) for group in routes if routes[group].name == "shm")
    assert cluster.lines[0].startswith(f"Not using --transport nccl for ranks {without}: they are")


def test_a_library_that_fails_between_machines_stays_within_them(cluster):
    cluster.broken = {((0, 2), "nccl"): None}
    assert names(cluster.choose_all()) == ["nccl", "nccl", "tcp", "tcp"]
    assert (1, 3) not in dict(cluster.trials)  # it is like (0, 2)
    assert any(s.startswith("Not using nccl for ranks (0, 2), (1, 3): [") for s in cluster.lines)
    assert cluster.lines[-1] == "Using nccl for ranks (0, 1), (2, 3); tcp for ranks (0, 2), (1, 3)."


def test_a_forced_library_gives_the_stages_the_cure_that_a_pair_needs(cluster):
    cluster.broken = {((0, 2), "nccl"): None}
    assert names(cluster.choose_all(transport="nccl")) == [SIMPLE] * 4


@pytest.mark.parametrize("incurable", [(0, 2), (0, 1)])
def test_a_forced_library_is_refused_where_no_cure_suits_both(cluster, incurable):
    cluster.broken = {((0, 2), "nccl"): None, (incurable, SIMPLE): None, (incurable, NO_P2P): None}
    with pytest.raises(InspanError, match=r"nccl does not work for ranks \(0, 2\)"):
        cluster.choose_all(transport="nccl")


def test_a_cure_reaches_only_the_ranks_that_need_it(cluster):
    cluster.broken = {((2, 3), "nccl"): None, ((2, 3), SIMPLE): None}
    routes = cluster.choose_all()
    assert names(routes) == ["nccl", NO_P2P, "tcp", "tcp"]
    assert environments_of(routes) == {2: {"NCCL_P2P_DISABLE": "1"}, 3: {"NCCL_P2P_DISABLE": "1"}}
    assert cluster.choose_all(transport="nccl") == routes
    assert any("nccl for ranks (0, 2), (1, 3): their other groups" in s for s in cluster.lines)


def test_pairs_take_the_cure_that_both_stages_have(cluster):
    cluster.facts = R9700
    assert names(cluster.choose_all()) == [SIMPLE] * 4


def test_a_forced_network_transport_says_which_groups_it_is_not_for(cluster):
    assert names(cluster.choose_all(transport="tcp")) == ["shm", "shm", "tcp", "tcp"]
    assert cluster.lines[1].startswith("Not using --transport tcp for ranks (0, 1), (2, 3): ")
    cluster.machines = (0, 0, 0, 0)
    assert names(cluster.choose_all(transport="tcp")) == ["tcp"] * 4


def test_a_group_that_broke_is_tested_itself_and_not_through_its_like(cluster):
    cluster.choose_all()
    cluster.broken = {((1, 3), "nccl"): None}
    routes = cluster.choose_all(RouteAdvice(retest=(((1, 3), LinkRoute("nccl")),)))
    assert names(routes) == ["nccl", "nccl", "nccl", "tcp"]


def test_in_any_layout_a_group_gets_what_it_passed_and_no_other_groups_fault(rig, monkeypatch):
    monkeypatch.setattr(verdict_cache, "_write", lambda *_: None)
    monkeypatch.setattr(verdict_cache.VerdictCache, "risking", lambda *_: contextlib.nullcontext())
    for seed in range(300):
        print("seed", seed)
        dice = random.Random(seed)
        size, rig.stages = dice.choice([(1, 2), (1, 4), (2, 2), (2, 3), (3, 2), (4, 1)])
        rig.machines = sorted(dice.choices(range(3), k=size * rig.stages))
        kinds = dice.choices([NVIDIA, NVIDIA, NVIDIA, R9700], k=3)
        rig.facts = [kinds[machine] for machine in rig.machines]
        if rig.stages > 1 and dice.random() < 0.3:
            rig.facts[:size] = [CPU] * size
        rungs = [
            "shm",
            "rdma",
            "tcp",
            "in-graph shm",
            "in-graph tcp",
            "gloo",
            "nccl",
            SIMPLE,
            NO_P2P,
        ]
        rig.script = {name: tuple(dice.uniform(1, 9) for _ in FAST) for name in rungs}
        rig.broken, groups = {}, groups_of(len(rig.machines), size)
        sound = rig.choose_all()
        assert_sound(rig, sound, groups)

        # One group's rungs fail while serving, or in the test, which its likes share.
        victim = dice.choice([group for group in groups if group in dict(rig.trials)])
        likes = [group for group in groups if group not in dict(rig.trials)]
        lost = tuple((victim, rung) for rung in sound[victim].rungs if rung.name != "tcp")
        advice = RouteAdvice(lost) if seed % 2 else None
        rig.broken = {} if advice else {(group, rung.name): None for group, rung in lost}
        routes = rig.choose_all(advice)
        assert_sound(rig, routes, groups)
        assert not any(rung in routes[victim].rungs for _, rung in lost)
        cures_moved = any(routes[g].environment != sound[g].environment for g in groups)
        for group in set(groups) - {victim, *(() if advice else likes)}:
            is_stage, was_cured = group[-1] - group[0] < size, environments_of(sound)
            # Only a pair yields to others, and only over the library's variables.
            if is_stage or not (cures_moved or was_cured):
                assert routes[group] == sound[group]


def assert_sound(rig, routes, groups):
    assert list(routes) == groups and len(set(rig.trials)) == len(rig.trials)
    for group, route in routes.items():
        facts = [rig.facts[rank] for rank in group]
        is_spread = len({rig.machines[rank] for rank in group}) > 1
        for rung in route.rungs:
            assert rung.transport != ("shm" if is_spread else "rdma")
            assert not rung.in_graph or CPU not in facts
            if rung.transport == "nccl":  # its ranks start with just what it was tested with
                assert facts in ([NVIDIA] * len(group), [R9700] * len(group))
                assert all(environments_of(routes).get(r, {}) == rung.environment for r in group)
            assert any(
                r.is_chosen and r.name == rung.name and group in r.groups for r in rig.results
            )
