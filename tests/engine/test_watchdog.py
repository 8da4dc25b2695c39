import time

import pytest

from inspan.core.ipc.heartbeat import Pulse, WatchClock
from inspan.core.protocol.step import StepPlan, StepResult
from inspan.engine.watchdog import Watchdog, Work, timeouts_for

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
