"""What the engine reports, and what it does on the front's word, with no process behind it."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from inspan.core.errors import Cause, Fault, InspanError
from inspan.core.ipc.channel import ChannelClosed
from inspan.core.protocol.messages import Start
from inspan.core.protocol.ranks import LinkRoute
from inspan.core.settings import Settings
from inspan.engine import workers
from inspan.engine.supervisor import Supervisor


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


@pytest.mark.parametrize("transport, lines", [("auto", 0), ("nccl", 1)])
def test_a_transport_that_one_rank_has_no_use_for_is_mentioned(transport, lines):
    supervisor, sent = supervise(transport=transport)
    supervisor._facts = [Mock()]
    assert supervisor._choose_route() == LinkRoute()
    assert len([line for line in sent if f"--transport {transport}" in line]) == lines
