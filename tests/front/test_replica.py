"""The budget of restarts, over an engine that dies of certain requests."""

from collections import deque
from unittest.mock import Mock

import pytest

from inspan.core.errors import Fault
from inspan.core.messages import Capacity, Incident, Occupancy, Ready, Report, Submit
from inspan.core.request import Output, Request, Sampling
from inspan.core.settings import Settings
from inspan.front.completion import Completion
from inspan.front.dispatch import Dispatcher
from inspan.front.params import SamplingParams
from inspan.front.replica import Replica

READY = Ready(Capacity(64, 8, 64, 16, 100), [], "none", 0)
POISON = [13]
CLIENTS = 20


def serve_poison(monkeypatch, kills):
    """The replica's state and last words, and how many requests failed alone."""
    said, faults, dispatcher = deque([READY]), [], Dispatcher()

    def run(order):
        if not isinstance(order, Submit):
            return
        if any(map(kills, order.requests)):
            said.extend([Incident(cause="worker-died", seen="It died.", fix=""), READY])
        else:
            outputs = [Output(r.id, [1], finish_reason="length") for r in order.requests]
            said.append(Report(outputs, Occupancy(), stepped=True))

    def on_message(replica, message):
        if isinstance(message, Ready):
            dispatcher.open_lane(replica, message.capacity)
        elif isinstance(message, Incident):
            dispatcher.close_lane(replica, message)
        elif isinstance(message, Fault):
            faults.append(message.seen)

    monkeypatch.setattr("inspan.front.replica.EngineLink", lambda *_: Mock(send=run))
    replica = Replica(0, Settings(model="m"), on_message)
    requests = [Request(id, POISON, 4, Sampling()) for id in range(CLIENTS)]
    generation = Mock(completions=[Completion(0, r, SamplingParams(), None) for r in requests])
    dispatcher.add(generation)
    while said and not faults:
        replica._hear(said.popleft())
    return replica.state, faults, generation.fail.call_count


@pytest.mark.parametrize(
    ("kills", "ending"),
    [
        (lambda request: request.prompt == POISON, ("ready", [], CLIENTS)),
        (
            lambda request: True,
            ("failed", ["It died. Giving up after 8 restarts in a row (--max-restarts)."], 1),
        ),
    ],
    ids=["some requests kill it", "every request kills it"],
)
def test_a_replica_gives_up_only_if_it_can_serve_nothing(monkeypatch, kills, ending):
    assert serve_poison(monkeypatch, kills) == ending
