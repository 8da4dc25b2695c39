"""What the supervisor does after each breakdown, with no process behind it."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from inspan.core.channel import ChannelClosed
from inspan.core.errors import Cause, InspanError
from inspan.core.messages import Capacity, Incident, Start
from inspan.core.seats import Route
from inspan.core.settings import Settings
from inspan.engine import supervisor as module
from inspan.engine.workers import Breakdown
from inspan.worker.sizing import fit_length

DEATH = Incident(cause="worker-died", seen="It died.", fix="")


def supervise(is_replacement=False, **settings):
    sent = []
    start = Start(Settings(model="m", **settings), 0, is_replacement)
    front = SimpleNamespace(start=start, send=sent.append, notify=sent.append)
    return module.Supervisor(front, Mock()), sent


@pytest.mark.parametrize(
    "trouble", [Breakdown(DEATH, "importing"), InspanError(Cause.WORKER_DIED, "A probe died.", "")]
)
@pytest.mark.parametrize(
    "is_replacement, ending, incidents", [(False, InspanError, 0), (True, ChannelClosed, 1)]
)
def test_a_death_while_starting_is_final_only_if_the_replica_never_worked(
    trouble, is_replacement, ending, incidents
):
    supervisor, sent = supervise(is_replacement)
    supervisor._bring_up = Mock(side_effect=[trouble, ChannelClosed])
    with pytest.raises(ending):
        supervisor.run()
    assert [incident.cause for incident in sent] == ["worker-died"] * incidents


def test_once_every_transport_has_stalled_the_requests_are_suspected_instead(monkeypatch):
    def choose_route(launcher, settings, facts, notify, rejected, report):
        for route in map(Route, ["shm", "tcp"]):
            if route not in rejected:
                return route
        raise InspanError(Cause.TRANSPORT_BROKEN, "No transport can join the ranks.", "")

    monkeypatch.setattr(module, "choose_route", choose_route)
    monkeypatch.setattr(module, "remember_stall", Mock())
    supervisor, sent = supervise(tensor_parallel_size=2)
    supervisor._facts, supervisor._capacity = [Mock()] * 2, Capacity(64, 8, 64, 16, 100)
    used = []
    for _ in range(4):
        supervisor._route = supervisor._route or supervisor._choose_route()
        used.append(supervisor._route.transport)
        supervisor._recover(Breakdown(DEATH, "serving", is_link=True), [7])
    assert used == ["shm", "tcp", "shm", "shm"]
    assert [bool(m.remedy) for m in sent if isinstance(m, Incident)] == [True, True, False, False]


@pytest.mark.parametrize("transport, lines", [("auto", 0), ("nccl", 1)])
def test_a_transport_that_one_rank_has_no_use_for_is_mentioned(transport, lines):
    supervisor, sent = supervise(transport=transport)
    supervisor._facts = [Mock()]
    assert supervisor._choose_route() == Route()
    assert len([line for line in sent if f"--transport {transport}" in line]) == lines


def test_a_cache_too_small_for_the_named_length_stops_only_the_first_start():
    settings, said = Settings(model="m", max_model_len=64), []
    with pytest.raises(InspanError, match="kv-cache-too-small"):
        fit_length(settings, 64, 3, 8, said.append, is_restart=False)
    assert fit_length(settings, 64, 3, 8, said.append, is_restart=True) == 48
    assert "--max-model-len 48" in said[0]
