"""The GPU paths, as far as one card can show them."""

import pytest
import torch

from inspan.core.protocol.ranks import LinkRoute, RouteAdvice
from inspan.core.settings import Settings
from inspan.engine.ladder import choose_routes
from inspan.engine.launcher import LocalLauncher
from inspan.transport.nccl import NcclGroup
from inspan.transport.segments import SegmentedGraph
from inspan.transport.wires.bootstrap import Bootstrap
from inspan.worker.probe.facts import device_facts
from tests.transport.member import members
from tests.transport.ranks import Store, placements

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


@pytest.mark.parametrize(
    ("transport", "in_graph"),
    [("shm", True), ("shm", False), ("tcp", True), ("tcp", False), ("gloo", False)],
)
def test_collectives_eagerly_and_in_graphs(transport, in_graph):
    with members(2) as check:
        assert check(LinkRoute(transport, in_graph), [0, 0]) == []


def test_stages_pass_tensors_on():
    with members(2) as check:
        for transport in ("shm", "tcp", "gloo"):
            assert check(LinkRoute(transport), [0, 0], tensor_size=1) == []


def test_nccl_refuses_and_the_ladder_takes_the_host_path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    settings = Settings(model="", tensor_parallel_size=2, device_ids=(0, 0))
    lines = []
    launcher, facts = LocalLauncher(settings, 0), [device_facts()] * 2
    routes, _ = choose_routes(launcher, settings, facts, lines.append, RouteAdvice())
    assert routes == {(0, 1): LinkRoute("shm", in_graph=True)}, lines
    (rejection,) = [line for line in lines if line.startswith("Not using")]
    assert rejection.startswith("Not using nccl: [visible-devices-conflict]")


def test_nccl_is_called_rightly_by_a_group_of_one(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.randn(1001, device="cuda").bfloat16()
        group = NcclGroup(Bootstrap(placements([0])[0], Store(), "test"), [0])
        out = x.new_zeros(1, 1001)

        def work():
            group.all_reduce(x)
            group.all_gather(x, out)

        work()
        assert torch.equal(out[0], x)
        group.gather(x, out.zero_())
        assert torch.equal(out[0], x)
        graph = SegmentedGraph(work, torch.cuda.graph_pool_handle())
        x.fill_(3)
        graph.replay()
        assert out.eq(3).all()
        group.check()
