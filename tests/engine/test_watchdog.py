import math
import time

import pytest

from inspan.core.ipc.heartbeat import Pulse, WatchClock
from inspan.core.protocol.ranks import LinkRoute, groups_of
from inspan.core.protocol.step import StepPlan, StepResult
from inspan.engine.step_times import StepTimes
from inspan.engine.watchdog import Watchdog, Work, involved_groups, timeouts_for

TIMEOUT = 25


class Replica:
    def __init__(self, ranks, tensor_size):
        self.now = 0
        self.watchdog = Watchdog(ranks, tensor_size, TIMEOUT, lambda: self.now)

    def run(self, seconds, pulses, work=None):
        """The first stall within the time. `pulses` gives each rank's, or None for silence."""
        for _ in range(seconds):
            self.now += 1
            for rank, pulse in enumerate(pulses(self.now) if callable(pulses) else pulses):
                if pulse:
                    self.watchdog.hear(rank, pulse)
            if stall := self.watchdog.check(work):
                return stall
        return None


def serving(collectives=0, inside=False, steps=5, gpu=False):
    return Pulse("serving", 0, steps, collectives, inside, gpu)


@pytest.mark.parametrize(
    "tensor_size, pulses, owing, culprit",
    [
        (1, [serving()], [0], 0),
        (2, [serving(9, inside=True), serving(8)], [0, 1], 1),
        (2, [serving(9), serving(9, inside=True)], [0, 1], 0),
        (2, [serving(9, inside=True), serving(9, inside=True)], [0, 1], None),
        (2, [serving(9), serving(9)], [0, 1], 0),
        (2, [serving(9, gpu=True), serving(9, gpu=True)], [0, 1], None),
        (2, [serving(9, gpu=True), serving(9, steps=4, gpu=True)], [0, 1], 1),
        (1, [serving(4), serving(5, inside=True), serving(5, inside=True)], [0, 1, 2], 0),
        (1, [serving(5), serving(9), serving(5, inside=True)], [1, 2], 1),
        (1, [serving(5), serving(5, inside=True)], [1], None),
    ],
)
def test_a_stalled_decode_step_is_put_down_to_the_rank_that_lags(
    tensor_size, pulses, owing, culprit
):
    replica = Replica(len(pulses), tensor_size)
    assert replica.run(TIMEOUT, pulses, Work(owing, timeouts=1)) is None
    assert replica.run(4, pulses, Work(owing, timeouts=1)).rank == culprit


@pytest.mark.parametrize("work", [None, Work([0, 1], 1)])
def test_a_rank_that_freezes_inside_a_collective_is_not_the_links_fault(work):
    replica, inside = Replica(2, 2), serving(9, inside=True)
    replica.run(1, [inside, inside], work)
    stall = replica.run(TIMEOUT + 2, [inside, None], work)
    assert (stall.rank, stall.is_silent) == (1, True)


def waiting_in(*groups):
    """-tp 2 -pp 2. A rank of the second stage gets to its sum only after its receive."""
    return [
        Pulse("serving", 0, 5, 9 + (group == (2, 3)), bool(group), group=group) for group in groups
    ]


def test_a_rank_that_waits_for_what_was_sent_is_the_links_fault():
    pulses = waiting_in((), (), (0, 2), (2, 3))
    assert Replica(4, 2).run(TIMEOUT + 4, pulses, Work([2, 3], 1)).rank is None


@pytest.mark.parametrize(
    ("waits", "ranks", "queued", "has_stalled", "involved"),
    [
        ([(0, 1), (0, 1), (0, 2), (1, 3)], [0, 1], [], True, [(0, 1)]),
        ([(), (), (0, 2), (2, 3)], [2, 3], [], True, [(0, 2)]),
        ([(0, 2), (0, 1), (0, 2), (2, 3)], [0, 1, 2, 3], [], False, [(0, 2)]),  # the rest follow
        ([(), (), (0, 2), (1, 3)], [0, 1], [(0, 1), (2, 3)], True, [(0, 1)]),
        ([(), (), (), ()], [2, 3], groups_of(4, 2), True, [(2, 3), (0, 2), (1, 3)]),
        ([(), (), (2, 3), ()], [2], groups_of(4, 2), False, [(2, 3)]),
        ([(), (), (), ()], [1], [], False, [(0, 1), (1, 3)]),
    ],
)
def test_which_groups_an_incident_involves(waits, ranks, queued, has_stalled, involved):
    routes = {g: LinkRoute("nccl" if g in queued else "tcp") for g in groups_of(4, 2)}
    assert list(involved_groups(routes, waiting_in(*waits), ranks, has_stalled)) == involved


def test_slow_progress_is_no_stall():
    replica = Replica(2, 2)
    assert replica.run(3000, lambda now: [Pulse("loading", now // 200), Pulse("waiting")]) is None
    assert replica.run(500, [Pulse("compiling")] * 2) is None
    assert replica.run(3000, [serving()] * 2) is None
    prefill = Work([0, 1], 1)
    assert replica.run(3000, lambda now: [Pulse("serving", now // 20)] * 2, prefill) is None
    replica.watchdog.hear(0, StepResult([]))
    assert replica.run(200, [serving()] * 2, Work([0, 1], 9)) is None


@pytest.mark.parametrize("phase", ["importing", "loading", "compiling", "capturing"])
def test_every_phase_of_a_start_has_a_deadline(phase):
    assert Replica(2, 2).run(700, [Pulse("waiting"), Pulse(phase)]).rank == 1


def test_the_clock_skips_a_suspend(monkeypatch):
    clock, later = WatchClock(), time.monotonic() + 3600
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert 0 < clock() <= 2


@pytest.mark.parametrize(
    ("starts", "counts", "timeouts"),
    [([0], [1000], 1), ([0], [8192], 9), ([100_000], [1000], 3), ([4000] * 256, [1] * 256, 1)],
)
def test_a_steps_deadline_grows_with_its_tokens_and_their_context(starts, counts, timeouts):
    assert timeouts_for(StepPlan(starts=starts, counts=counts)) == timeouts


@pytest.mark.parametrize(("second", "culprit"), [("connecting", None), ("opening its device", 1)])
def test_a_hang_while_all_connect_is_the_links_fault(second, culprit):
    assert Replica(2, 2).run(200, [Pulse("connecting"), Pulse(second)]).rank == culprit


def early_verdict(pulse, activity, allowed, seconds=20):
    """When it comes, for one rank with a step in flight."""
    replica = Replica(1, 1)
    replica.watchdog.hear(0, serving())
    while replica.now < seconds:
        replica.now += 0.5
        if pulse:
            replica.watchdog.hear(0, pulse(replica.now))
        work = Work([0], 1)
        if replica.watchdog.check_closely(work, lambda: allowed, lambda _: activity(replica.now)):
            return replica.now
    return None


@pytest.mark.parametrize(
    ("activity", "allowed", "when"),
    [
        (lambda _: "stopped", math.inf, 3),
        (lambda _: "asleep", 0.1, 3),
        (lambda _: "asleep", 10, 10.5),
        (lambda _: "busy", 0.1, None),
        (lambda now: "asleep" if now % 1.5 else "busy", 0.1, None),
    ],
)
def test_a_silent_rank_is_condemned_early_unless_it_waits_for_a_core(activity, allowed, when):
    assert early_verdict(None, activity, allowed) == when


@pytest.mark.parametrize(
    ("share", "allowed", "when"), [(1, 0.1, 3), (1, 8, 8), (1, math.inf, None), (0.1, 0.1, None)]
)
def test_a_step_is_overdue_only_by_the_time_that_its_device_has_worked(share, allowed, when):
    def pulse(now):
        return Pulse("serving", steps=5, worked=now * share)

    assert early_verdict(pulse, None, allowed) == when


def test_an_engine_that_did_not_run_condemns_nobody_whose_pulses_it_has_not_read():
    replica = Replica(1, 1)
    for _ in range(3):
        replica.watchdog.hear(0, serving())
        replica.now += 5
        assert replica.watchdog.check_closely(None, lambda: 0, lambda _: "asleep") is None


def test_a_step_is_bounded_by_measured_ones_in_tokens_and_context():
    now = [0.0]
    times = StepTimes(True, lambda: now[0])

    def allowed_then_taking(seconds, starts, counts, **rest):
        times.begin(StepPlan(starts=starts, counts=counts, **rest))
        allowed = times.allowed()
        now[0] += seconds
        times.end(1)
        return allowed

    assert allowed_then_taking(0.01, [1000], [1]) == math.inf
    assert allowed_then_taking(0.01, [1001], [1]) == pytest.approx(0.1)
    assert allowed_then_taking(0.05, [32_000], [1]) == pytest.approx(3.2)
    assert allowed_then_taking(0.5, [0], [1000]) > 5
    assert allowed_then_taking(0.5, [0], [1000]) == pytest.approx(5)
    assert allowed_then_taking(2, [4000] * 256, [1] * 256) > 20  # as many pairs, far more to read
    assert allowed_then_taking(1, [0], [1000], scored_rows={0: 1}) == math.inf
