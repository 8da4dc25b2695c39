import random
from collections import deque

import pytest

from inspan.core.protocol.messages import Occupancy
from inspan.core.protocol.pools import Capacity, Full, Pool
from inspan.core.protocol.request import Request, Sampling
from inspan.core.protocol.step import StepResult
from inspan.scheduler.packing import PackingScheduler

ROOM = 1024


def scheduler_with(*lengths):
    scheduler = PackingScheduler(Capacity(512, 4, ROOM, 16, pools=(Pool(Full(), 1),)))
    for index, length in enumerate(lengths):
        scheduler.add(Request(index, [index] * length, 1, Sampling()))
    return scheduler


def result_of(plan):
    vectors = [str(admission.tokens[0]).encode() for admission in plan.admissions]
    return StepResult([[0]] * len(vectors), vectors=vectors)


@pytest.mark.parametrize("seed", range(10))
def test_every_request_that_is_not_aborted_gets_its_own_vectors_once(seed):
    rng, scheduler = random.Random(seed), scheduler_with()
    plans, waiting, added = deque(), set(), 0
    while added < 100 or waiting or plans:
        if added < 100 and rng.random() < 0.7:
            prompt = [added] * rng.choice([1, 30, 600, 2 * ROOM])
            scheduler.add(Request(added, prompt, 1, Sampling(), priority=rng.randrange(2)))
            waiting.add(added)
            added += 1
        if rng.random() < 0.2:
            scheduler.abort(aborted := rng.randrange(added + 1))
            waiting.discard(aborted)
        if len(plans) < 2 and rng.random() < 0.5 and (plan := scheduler.plan()):
            assert len(plan.counts) == 1 or sum(plan.counts) <= ROOM
            plans.append(plan)
        elif plans:
            for output in scheduler.complete(result_of(plans.popleft())):
                assert output.vectors == str(output.request_id).encode()
                waiting.remove(output.request_id)
        occupancy = scheduler.occupancy
        assert occupancy.running + occupancy.waiting == len(waiting)
    assert scheduler.occupancy == Occupancy(used=(0,))


def test_small_requests_pass_a_large_one_but_not_for_ever():
    scheduler = scheduler_with(1000, *[500] * 40)
    steps = [scheduler.plan().counts for _ in range(10)]
    assert steps == [[500, 500]] * 8 + [[1000], [500, 500]]
