"""The pacer, against a device that takes a known time for each step."""

import random
from collections import deque

import pytest

from inspan.engine.pacing import Pacer

TICK = 0.0005


def simulate(arrivals, seconds, paces=True):
    """Returns how long each arrival waited for its step to begin, and the device's idle share."""
    now, rng = 0.0, random.Random(0)
    pacer, arrivals = Pacer(lambda: now), deque(arrivals)
    ends, newcomers, waits, idle = deque(), [], [], 0.0
    while now < seconds:
        while arrivals and arrivals[0] <= now:
            newcomers.append(arrivals.popleft())
            pacer.arrive()
        if ends and ends[0] <= now:
            ends.popleft()
            pacer.end(1)
        if len(ends) < 2 and not (paces and pacer.delay()):
            free = ends[-1] if ends else now
            begin, tokens = max(free, now + 0.001), 20 + 1000 * len(newcomers)
            ends.append(begin + max(0.02, tokens * 5e-5) * rng.uniform(0.97, 1.03))
            pacer.begin(tokens)
            waits += [begin - arrival for arrival in newcomers]
            newcomers, idle = [], idle + begin - free
        now += TICK
    return waits, idle / seconds


def test_arrivals_wait_a_third_less_and_the_device_stays_busy():
    rng = random.Random(1)
    arrivals = sorted(rng.uniform(0, 20) for _ in range(100))
    (paced, idle), (unpaced, _) = simulate(arrivals, 20), simulate(arrivals, 20, paces=False)
    assert sum(paced) < 2 / 3 * sum(unpaced)
    assert idle < 0.002


@pytest.mark.parametrize("arrival, is_paced", [(None, False), (0.0, False), (9.0, True)])
def test_it_waits_only_while_requests_trickle_in(arrival, is_paced):
    now = 0.0
    pacer = Pacer(lambda: now)
    pacer.begin(1)
    for step in range(100):
        if arrival is not None and step == round(arrival * 10):
            pacer.arrive()
        pacer.begin(1)
        now += 0.1
        pacer.end(1)
    assert bool(pacer.delay()) == is_paced
