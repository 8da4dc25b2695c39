"""Random breakdowns over fake replicas: only a request that kills workers may be lost."""

import itertools
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from inspan.core.model.vision import Image
from inspan.core.protocol.messages import Incident, Occupancy, Report
from inspan.core.protocol.request import Output
from inspan.core.settings import Settings
from inspan.front.replicas.dispatch import Dispatcher
from inspan.front.replicas.recovery import History, decide
from inspan.front.replicas.replica import Recovery
from tests.capacities import make_capacity
from tests.front.replicas.support import LENGTH, add

CAPACITY = make_capacity(64, 8, 64, 16, 100)
INDICES = itertools.count()


class FakeReplica:
    """Each request's tokens are 0, 1, 2 and so on. A poisonous one kills it at one of them."""

    def __init__(self, dispatcher, fatal_tokens):
        self.dispatcher, self.fatal_tokens = dispatcher, fatal_tokens
        self.index = next(INDICES)
        self.made = {}
        self.is_up = False

    def submit(self, requests):
        assert self.is_up
        self.made |= {request.id: len(request.output) for request in requests}

    def abort(self, request_ids):
        pass

    def note_ended_request(self):
        pass

    def break_down(self, incident):
        self.is_up, self.made = False, {}
        recovery = None
        if incident:
            history = History(Settings(model="m"), has_worked=True)
            recovery = Recovery(
                incident, decide(history, incident, self.dispatcher.strikes_on(self), 0)
            )
        self.dispatcher.close_lane(self, recovery)

    def step(self):
        if not self.is_up:
            self.is_up = True
            self.dispatcher.open_lane(self, CAPACITY)
        elif any(self.fatal_tokens.get(id) == made for id, made in self.made.items()):
            self.break_down(Incident(cause="worker-died", seen="", fix="", computing=[*self.made]))
        else:
            outputs = [
                Output(id, [made], finish_reason="length" if made == LENGTH - 1 else None)
                for id, made in self.made.items()
            ]
            self.made = {id: made + 1 for id, made in self.made.items() if made < LENGTH - 1}
            self.dispatcher.deliver(self, Report(outputs, Occupancy(), stepped=True))


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(
    st.integers(1, 3),
    st.lists(st.sampled_from([None, None, None, 0, 1, 4]), min_size=1, max_size=8),
    st.randoms(use_true_random=False),
)
def test_only_poison_fails_and_the_rest_miss_no_token(replica_count, fatal, random):
    dispatcher = Dispatcher()
    replicas = [FakeReplica(dispatcher, dict(enumerate(fatal))) for _ in range(replica_count)]
    generations = []
    for _ in fatal:
        generations.append(add(dispatcher))
        for _ in range(random.randrange(4)):
            random.choice(replicas).step()
        if random.random() < 0.2:
            random.choice(replicas).break_down(None)  # as when scaling down
    for _ in range(300):
        for replica in replicas:
            replica.step()

    assert len(dispatcher) == 0
    for generation, fatal_token in zip(generations, fatal, strict=True):
        made = LENGTH if fatal_token is None else fatal_token
        assert generation.completions[0].tokens == list(range(made))
        assert (generation._error is None) == (fatal_token is None)


def test_a_request_whose_replica_has_gone_does_not_wait_for_a_busy_one_to_empty():
    dispatcher = Dispatcher()
    broken, busy = (FakeReplica(dispatcher, {}) for _ in range(2))
    blame = Incident(cause="worker-died", seen="", fix="", computing=[1])
    add(dispatcher)
    add(dispatcher)
    for _ in range(2):
        broken.step()
        broken.break_down(blame)
    busy.step()  # takes the suspect, while the other request waits
    broken.step()
    busy.break_down(None)  # so the suspect joins the other request
    busy.step()
    add(dispatcher)
    broken.break_down(blame)
    assert set(busy.made) == {0, 2}
    dispatcher.close_lane(broken)
    assert set(busy.made) == {0, 1, 2}


def test_a_request_goes_to_the_replica_that_has_seen_its_image():
    dispatcher = Dispatcher()
    replicas = [FakeReplica(dispatcher, {}) for _ in range(2)]
    for replica in replicas:
        replica.is_up = True
        dispatcher.open_lane(replica, make_capacity(512, 8, 64, 16, 100))
    look = {"pixels": b"", "mean": (0, 0, 0), "spread": (1, 1, 1)}
    for digest in (b"cat", b"dog", b"dog", b"dog", b"cat"):
        image = Image(start=2, rows=16, columns=16, digest=digest, **look)
        add(dispatcher, [1] * 300, images=(image,))
    assert [set(replica.made) for replica in replicas] == [{0, 4}, {1, 2, 3}]


def test_each_phase_of_a_request_is_timed(monkeypatch):
    clock, dispatcher = [100], Dispatcher()
    for module in ("requests.completion", "replicas.dispatch"):
        stopped = SimpleNamespace(monotonic=lambda: clock[0])
        monkeypatch.setattr(f"inspan.front.{module}.time", stopped)
    replica = FakeReplica(dispatcher, {})
    replica.step()
    add(dispatcher)
    for clock[0], started, outputs in [
        (101, [0], []),
        (103, [], [Output(0, [5])]),
        (107, [0], [Output(0, [5])]),  # after a preemption
        (115, [], [Output(0, [5, 5], finish_reason="length")]),
    ]:
        dispatcher.deliver(replica, Report(outputs, Occupancy(), stepped=True, started=started))
    tally = dispatcher.tallies[replica.index]
    seconds = {"queue": 1, "prefill": 2, "first_token": 3, "decode": 12, "running": 14, "whole": 15}
    seconds |= {"gap": 12, "mean_gap": 4}
    assert {name: getattr(tally, f"{name}_seconds").total for name in seconds} == seconds
    assert (tally.preemptions, tally.output_tokens, tally.endings["length"]) == (1, 4, 1)
