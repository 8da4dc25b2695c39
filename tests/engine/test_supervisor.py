"""What the engine reports, and what it does on the front's word, with no process behind it."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from inspan.core.errors import Cause, Fault, InspanError
from inspan.core.ipc.channel import ChannelClosed
from inspan.core.ipc.heartbeat import Pulse
from inspan.core.protocol.messages import Start
from inspan.core.protocol.ranks import LinkRoute, groups_of
from inspan.core.settings import Settings
from inspan.engine import workers
from inspan.engine.supervisor import Supervisor
from inspan.engine.watchdog import Stall, Work


def supervise(launcher=None, **settings):
    sent, start = [], Start(Settings(model="m", **settings), 0)
    front = SimpleNamespace(await_start=lambda: start, send=sent.append, notify=sent.append)
    return Supervisor(front, launcher or Mock(), start), sent


def test_a_machine_lost_while_workers_start_is_reported_and_then_waited_for():
    launcher = Mock()
    launcher.start.side_effect = InspanError(Cause.PEER_UNREACHABLE, "No answer.", "")
    launcher.renew.side_effect = InspanError(Cause.PEER_UNREACHABLE, "Waited in vain.", "")
    supervisor, sent = supervise(launcher)
    with pytest.raises(InspanError, match="Waited in vain"):
        supervisor.run()
    assert [incident.seen for incident in sent] == ["No answer."]


@pytest.mark.parametrize(
    ("reported", "cause", "rank"),
    [("gpu-out-of-memory", "gpu-out-of-memory", 0), ("peer-unreachable", "worker-died", 1)],
)
def test_a_death_explains_a_lost_peer_but_hides_no_ranks_own_fault(
    monkeypatch, reported, cause, rank
):
    members = [Mock(), Mock()]
    members[0].channel.receive.return_value = [Fault(reported, "It failed.", "")]
    members[1].channel.receive.side_effect = ChannelClosed
    launcher = Mock(ranks=[Mock(), Mock()], **{"start.return_value": members})
    monkeypatch.setattr(workers, "wait", lambda *_: None)
    with pytest.raises(workers.IncidentError) as raised:
        workers.Workers(launcher, Settings(model="m", tensor_parallel_size=2), {}).receive()
    assert (raised.value.incident.cause, raised.value.incident.rank) == (cause, rank)


def test_a_stall_in_one_pair_involves_that_pair_and_shows_a_rank_that_waits():
    members = [Mock(**{"examine.return_value": f"stack {rank}"}) for rank in range(4)]
    launcher = Mock(ranks=[Mock()] * 4, **{"start.return_value": members})
    routes = dict.fromkeys(groups_of(4, 2), LinkRoute("tcp"))
    stalled = workers.Workers(launcher, Settings(model="m", tensor_parallel_size=2), routes)
    for rank, group in enumerate([(), (), (2, 3), (1, 3)]):
        stalled._watchdog.hear(rank, Pulse("serving", in_collective=bool(group), group=group))
    incident = stalled._stall(Stall(None, 25, False), Work([2, 3], 1)).incident
    assert (incident.involved, incident.stack) == (((1, 3),), "stack 2")


@pytest.mark.parametrize("transport, lines", [("auto", 0), ("nccl", 1)])
def test_a_transport_that_one_rank_has_no_use_for_is_mentioned(transport, lines):
    supervisor, sent = supervise(transport=transport)
    supervisor._facts = [Mock()]
    assert supervisor._choose_routes() == {}
    assert len([line for line in sent if f"--transport {transport}" in line]) == lines
