"""The launcher on a real Ray cluster, with stand-ins for the engine and the workers."""

import contextlib
import os
import shutil

import pytest

from inspan.core.errors import InspanError
from tests.cluster.puppet import Puppet
from tests.serving import wait_until

FIRST, SECOND = "twin (10.77.0.1)", "twin (10.77.0.2)"
MEMBER = "tests.cluster.member"


def column(rows, key):
    return [row[key] for row in rows]


def fault(call, *arguments, **options):
    with pytest.raises(InspanError) as caught:
        call(*arguments, **options)
    return caught.value


@pytest.fixture(scope="class")
def engine(network):
    env = {"NCCL_PROTO": "Simple", "NCCL_IB_GID_INDEX": "1", "RAY_ADDRESS": "localhost:6379"}
    with contextlib.closing(Puppet(network.hosts[0], env)) as engine:
        yield engine


class TestWithOneEngine:
    def test_ranks_meet_on_the_shared_network_and_can_be_watched(self, network, engine):
        ranks = engine.open(tp=2)
        assert column(ranks, "host") == [FIRST, SECOND]
        assert column(ranks, "machine") == [0, 1]
        assert column(ranks, "interface") == ["eth0", "eth0"]
        assert any(SECOND in line and "NCCL_IB_GID_INDEX" in line for line in engine.said())

        findings = engine.start(NCCL_P2P_DISABLE="1")
        assert findings[0]["peers"] == ["10.77.0.2"]
        near, far = column(findings, "environ")
        assert far["NCCL_PROTO"] == "Simple" and far["NCCL_P2P_DISABLE"] == "1"
        assert "NCCL_P2P_DISABLE" not in near
        assert near["NCCL_IB_GID_INDEX"] == "1" and "NCCL_IB_GID_INDEX" not in far
        pid = engine.pids()[1]
        wait_until(lambda: f"[{SECOND} pid {pid}] rank 1 has started\n" in engine.log, "its log")
        assert "in ignore_the_engine" in engine.examine(1)

        network.hosts[1].processes()[pid].suspend()
        assert "stopped" in engine.examine(1)
        network.hosts[1].processes()[pid].terminate()
        network.hosts[1].processes()[pid].resume()
        assert engine.lost_rank() == 1
        assert ["signal 9" in end for end in engine.stop()] == [True, False]
        assert engine.renew() == ranks and engine.said() == []

    def test_a_killed_agent_takes_its_workers_along_and_is_replaced(self, network, engine):
        ranks = engine.open(pp=2)
        engine.start()
        network.hosts[1].processes()[engine.pids()[1]].parent().kill()
        assert engine.lost_rank() == 1
        engine.stop()
        assert not network.hosts[1].processes(MEMBER)
        assert engine.renew() == ranks
        assert engine.start()[0]["peers"] == ["10.77.0.2"]
        engine.stop()

    def test_a_host_on_which_ray_was_restarted_is_taken_back(self, network, engine):
        ranks = engine.open(tp=2)
        network.hosts[1].stop_ray()
        network.hosts[1].start_ray()
        wait_until(lambda: engine.device_count() == 0, "Ray to put the group on the new node")
        assert engine.renew(seconds=20) == ranks

    def test_too_few_devices_is_an_error_with_the_counts(self, engine):
        error = fault(engine.open, tp=2, pp=2)
        assert error.cause == "not-enough-gpus"
        assert "needs 4 CPUs" in error.seen and "free of 2" in error.seen

    def test_differences_between_copies_of_the_model_are_named(self, network, engine):
        folder = str(network.hosts[0].own / "model")
        ours, theirs = (host.folder / "own/model" for host in network.hosts[:2])
        ours.mkdir()
        (ours / "config.json").write_text("{}")
        (ours / "model.safetensors").write_bytes(b"base")
        engine.open(tp=2, model=folder)
        error = fault(engine.model_folders, folder)
        assert error.cause == "model-not-found" and SECOND in error.seen

        shutil.copytree(ours, theirs)
        assert engine.model_folders(folder) == [folder, folder]
        (theirs / "model.safetensors").write_bytes(b"tune")
        error = fault(engine.model_folders, folder)
        assert "model.safetensors" in error.seen and SECOND in error.seen
        assert "config.json" not in error.seen

    def test_a_hub_model_is_found_in_each_hosts_own_cache(self, network, engine):
        snapshot = f"home/.cache/huggingface/hub/models--some--model/snapshots/{'a' * 40}"
        ours, theirs = network.hosts[0].folder / "own/snapshots", network.hosts[1].folder / snapshot
        for folder in (ours / ("a" * 40), theirs):
            folder.mkdir(parents=True)
            (folder / "config.json").write_text("{}")
            (folder / "model.safetensors").write_bytes(b"base")
        engine.open(tp=2, model="some/model")
        folder = str(network.hosts[0].own / "snapshots" / ("a" * 40))
        assert engine.model_folders(folder) == [folder, str(theirs)]

    def test_a_survey_reports_each_node_apart(self, engine):
        assert engine.survey(second_host_will="fail") == [
            [FIRST, "10.77.0.1", "10.77.0.1"],
            [SECOND, "10.77.0.2", "missing-module"],
        ]
        assert engine.survey(second_host_will="hang", seconds=1)[1][2] == "peer-unreachable"

    def test_a_host_that_is_cut_off_ends_its_workers_and_a_spare_steps_in(self, network, engine):
        _, lost, spare = network.hosts
        engine.open(tp=2, stall_timeout=1)
        engine.start()
        try:
            spare.start_ray()
            with network.cut_off(lost):
                assert "does not answer" in engine.examine(1)
                assert engine.lost_rank() == 1
                assert engine.stop()[1] == "is cut off"
                wait_until(lambda: not lost.processes(MEMBER), "its worker to end", 15)
                error = fault(engine.renew, seconds=1)
                assert error.cause == "peer-unreachable" and SECOND in error.seen
                ranks = engine.renew(spare_after=0)
            assert column(ranks, "address") == ["10.77.0.1", "10.77.0.3"]
            assert SECOND in engine.said()[0] and "10.77.0.3" in engine.said()[1]
            assert engine.start()[0]["peers"] == ["10.77.0.3"]
        finally:
            spare.stop_ray()


def test_replicas_that_start_at_once_share_the_cluster_and_die_alone(network, engine_on):
    hosts = network.hosts[:2]
    engines = [engine_on(hosts[0]) for _ in range(2)]
    wait_until(lambda: [engine.device_count() for engine in engines] == [2, 2], "free CPUs")
    for engine, replica in zip(engines, (0, 2), strict=True):  # both try the same node first
        engine.begin("open", replica=replica)
    hosts_taken = [engine.finish()[0]["host"] for engine in engines]
    assert sorted(hosts_taken) == [FIRST, SECOND]

    for engine in engines:
        engine.start()
    far = engines[hosts_taken.index(SECOND)]
    hosts[1].processes()[far.pids()[0]].suspend()
    hosts[0].processes()[far.own_pid()].kill()
    wait_until(lambda: not hosts[1].processes(MEMBER), "the orphan to end", 5)
    assert hosts[0].processes(MEMBER)
    near = engines[hosts_taken.index(FIRST)]
    wait_until(lambda: near.device_count() == 1, "its CPU to be given back")


def test_a_gpu_node_gets_the_ranks_and_its_variables_agree(network, engine_on):
    """Ray is told of two cards, and takes them for NVIDIA's, as it does when its probe fails."""
    gpu_host = network.hosts[2]
    gpu_host.start_ray(gpus=2, env={"HIP_VISIBLE_DEVICES": "2,3", "GLOO_SOCKET_IFNAME": "eth0"})
    try:
        engine = engine_on(network.hosts[1], ROCR_VISIBLE_DEVICES="0")
        ranks = engine.open(tp=2)
        assert [(rank["address"], rank["device"]) for rank in ranks] == [
            ("127.0.0.1", 0),
            ("127.0.0.1", 1),
        ]
        for environ in column(engine.start(), "environ"):
            assert environ["HIP_VISIBLE_DEVICES"] == environ["CUDA_VISIBLE_DEVICES"] == "2,3"
            assert "ROCR_VISIBLE_DEVICES" not in environ
    finally:
        gpu_host.stop_ray()


def test_a_card_that_ray_did_not_count_is_not_left_idle(network, engine_on):
    gpu_host = network.hosts[2]
    tool = gpu_host.folder / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'NVIDIA L4, 00000000:41:00.0, 8.9, 23034'")
    tool.chmod(0o755)
    gpu_host.start_ray(env={"PATH": f"{gpu_host.folder}:{os.environ['PATH']}"})
    try:
        error = fault(engine_on(network.hosts[0]).open, tp=3)
        assert "10.77.0.3): Ray counts no GPUs" in error.seen and "--num-gpus=1" in error.fix
    finally:
        gpu_host.stop_ray()


def test_an_interface_that_leads_nowhere_is_obeyed_and_named(network, engine_on):
    engine = engine_on(network.hosts[0], NCCL_SOCKET_IFNAME="lan")
    assert column(engine.open(tp=2), "address") == ["10.88.0.1", "10.88.0.2"]
    error = fault(engine.start)
    assert error.cause == "peer-unreachable" and "10.88.0.2" in error.seen
    wait_until(lambda: not network.hosts[0].processes(MEMBER), "the first rank to end", 5)


@pytest.mark.parametrize(
    ("address", "settings", "cause", "words"),
    [
        ("", {}, "peer-unreachable", "not running on this machine"),
        ("local", {}, "bad-setting", "RAY_ADDRESS"),
        ("ray://10.77.0.1:10001", {}, "bad-setting", "RAY_ADDRESS"),
        ("", {"device_ids": [0]}, "bad-setting", "--device-ids"),
    ],
)
def test_no_cluster_is_ever_started(network, engine_on, address, settings, cause, words):
    outsider = network.hosts[2]
    error = fault(engine_on(outsider, RAY_ADDRESS=address).open, **settings)
    assert error.cause == cause and words in error.seen
    assert not outsider.processes("raylet")
