"""What a scheduler could get wrong and still give the right tokens."""

import hashlib

import pytest
from msgspec.structs import replace

from inspan.core.protocol.request import TokenLogprobs
from inspan.core.protocol.step import NAN_TOKEN, StepResult
from inspan.scheduler.cache import Cache
from inspan.scheduler.scheduler import Scheduler
from tests.capacities import make_capacity
from tests.scheduler.simulation import Simulation, make_request

PROMPT = list(range(10, 22))


def capacity(pages=32, seqs=4, step_tokens=32):
    return make_capacity(min(32, pages * 4), seqs, step_tokens, page_size=4, pages=pages)


def run_together(simulation, *requests):
    for request in requests:
        simulation.add(request)
    simulation.drain()
    return simulation


def test_a_long_prompt_is_chunked_beside_a_decoding_row():
    simulation = run_together(
        Simulation(capacity(step_tokens=5)), make_request(0, [1], 8), make_request(1, PROMPT, 1)
    )
    assert [plan.counts for plan in simulation.plans[:4]] == [[1, 4], [1, 4], [1, 4], [1]]


@pytest.mark.parametrize(
    ("lengths", "steps"),
    [
        ([5, 5, 5, 5], [[5], [5], [5], [5]]),
        ([2, 2, 2, 2], [[2, 2], [2, 2]]),  # one alone is not ample
        ([5, 5, 3], [[5, 3], [5]]),  # the oldest is sure of its share
        ([5, 5, 5, 17], [[5, 5], [5], [17]]),  # nor is less than a quarter
        ([12, 12, 12], [[12, 12, 8], [4]]),  # a backlog fills the step
    ],
)
def test_a_step_with_ample_tokens_takes_no_further_prompt(lengths, steps):
    requests = (make_request(index, [index] * length, 1) for index, length in enumerate(lengths))
    simulation = run_together(Simulation(replace(capacity(), ample_tokens=4)), *requests)
    assert [plan.counts for plan in simulation.plans] == steps


def test_the_next_step_is_planned_before_this_one_ends():
    scheduler = Scheduler(capacity())
    scheduler.add(make_request(0, PROMPT, 2))
    assert [scheduler.plan().starts, scheduler.plan().starts] == [[0], [12]]
    assert scheduler.plan() is None


def test_a_repeated_prompt_computes_only_its_last_page():
    simulation = run_together(Simulation(capacity()), make_request(0, PROMPT, 1))
    run_together(simulation, make_request(1, PROMPT, 1))
    assert simulation.cached_tokens == {0: 0, 1: 8}


def test_a_follow_up_reuses_generated_tokens():
    simulation = run_together(Simulation(capacity()), make_request(0, PROMPT, 5))
    run_together(simulation, make_request(1, [*PROMPT, *simulation.tokens[0], 9], 1))
    assert simulation.cached_tokens[1] == 16


def test_an_equal_page_after_another_beginning_is_not_reused():
    simulation = run_together(Simulation(capacity()), make_request(0, PROMPT, 1))
    run_together(simulation, make_request(1, PROMPT[4:], 1))
    assert simulation.cached_tokens[1] == 0


def test_equal_prompts_that_arrive_together_are_computed_once():
    twins = [make_request(request_id, PROMPT, 1) for request_id in range(3)]
    assert run_together(Simulation(capacity()), *twins).cached_tokens == {0: 0, 1: 8, 2: 8}


def test_a_request_that_waits_for_a_shared_page_keeps_its_slot():
    requests = make_request(0, PROMPT, 9), make_request(1, PROMPT, 1), make_request(2, [1], 9)
    simulation = run_together(Simulation(capacity(seqs=2)), *requests)
    admitted = [admission for plan in simulation.plans for admission in plan.admissions]
    assert [admission.tokens for admission in admitted] == [PROMPT, PROMPT, [1]]


def test_small_requests_do_not_overtake_one_that_waits_for_room():
    requests = make_request(0, [1] * 5, 3), make_request(1, PROMPT, 1), make_request(2, [2, 2], 1)
    simulation = run_together(Simulation(capacity(pages=4)), *requests)
    admitted = [admission for plan in simulation.plans for admission in plan.admissions]
    assert [admission.prompt_length for admission in admitted] == [5, 12, 2]


def test_a_full_cache_preempts_the_youngest_which_resumes_first():
    requests = (
        make_request(0, [5] * 4, 12),
        make_request(1, [6] * 3, 12),
        make_request(2, [7, 7], 1),
    )
    simulation = run_together(Simulation(capacity(pages=4, seqs=2)), *requests)
    admitted = [admission for plan in simulation.plans for admission in plan.admissions]
    assert [admission.prompt_length for admission in admitted] == [4, 3, 3, 2]
    assert simulation.scheduler.occupancy.preemptions == 1


def test_pages_that_a_preempted_prompt_computed_itself_do_not_count_as_cached():
    requests = make_request(0, [5], 7), make_request(1, [*PROMPT, 1, 2, 3], 1)
    simulation = run_together(Simulation(capacity(pages=5, step_tokens=3)), *requests)
    assert simulation.scheduler.occupancy.preemptions == 1
    assert simulation.cached_tokens[1] == 0


def test_nan_ends_only_its_own_request_and_caches_nothing():
    scheduler = Scheduler(capacity())
    scheduler.add(make_request(0, PROMPT, 3))
    scheduler.add(make_request(1, [1, 1], 3))
    scheduler.plan()
    scores = [TokenLogprobs(-0.5, 1, [], [])]
    broken, sound = scheduler.complete(StepResult([[NAN_TOKEN], [2]], {1: scores}))
    assert (broken.tokens, broken.fault.cause) == ([], "nan-logits")
    assert (sound.tokens, sound.logprobs, sound.fault) == ([2], scores, None)
    scheduler.add(make_request(2, PROMPT, 3))
    assert scheduler.plan().starts == [2, 0]


def test_a_pipeline_decodes_different_sequences_in_each_step_in_flight():
    simulation = Simulation(make_capacity(64, 8, 64, 4, 100), depth=2, stages=2)
    for request_id in range(6):
        simulation.add(make_request(request_id, [1, 2], max_tokens=4))
    simulation.launch()
    simulation.collect()
    simulation.launch()
    prompts, first, second = simulation.plans
    assert len(prompts.slots) == 6
    assert len(first.slots) == len(second.slots) == 3
    assert not set(first.slots) & set(second.slots)
    simulation.drain()


def steps_to_first_token(simulation, request_id):
    before = len(simulation.plans)
    while not simulation.tokens[request_id] and request_id not in simulation.endings:
        simulation.launch()
        simulation.collect()
    return len(simulation.plans) - before


def roomy(seqs=64):
    return Simulation(make_capacity(512, seqs, 16, 4, 4000), depth=1)


@pytest.mark.parametrize("long_ones", [1, 20])
def test_a_short_prompt_is_in_the_next_step_however_many_long_ones_came_before(long_ones):
    simulation = roomy()
    for request_id in range(1, long_ones + 1):
        simulation.add(make_request(request_id, [request_id] * 400, 1))
    simulation.launch()
    simulation.collect()
    simulation.add(make_request(0, PROMPT, 1))
    assert steps_to_first_token(simulation, 0) == 1


@pytest.mark.parametrize("priority", [0, -1])
def test_a_flood_of_short_prompts_leaves_a_long_one_a_quarter_of_each_step(priority):
    simulation = roomy()
    simulation.add(make_request(0, [1] * 100, 1))
    simulation.launch()
    for request_id in range(1, 200):
        simulation.add(make_request(request_id, [request_id] * 8, 1, priority=priority))
    assert steps_to_first_token(simulation, 0) <= (100 - 16) // 4


def test_prompts_of_one_length_end_in_turn_rather_than_all_late():
    simulation = roomy()
    for request_id in range(4):
        simulation.add(make_request(request_id, [request_id] * 64, 1))
    assert [steps_to_first_token(simulation, request_id) for request_id in range(4)] == [4] * 4


def test_priority_decides_who_is_admitted_and_who_is_preempted():
    simulation = Simulation(capacity(pages=4, seqs=2))
    simulation.add(make_request(0, [5] * 4, 12, priority=1))
    simulation.launch()
    run_together(simulation, make_request(1, [7], 1), make_request(2, [6] * 3, 12, priority=-1))
    admitted = [admission for plan in simulation.plans for admission in plan.admissions]
    assert [admission.prompt_length for admission in admitted] == [4, 3, 1, 4]


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(None) or real(*given))
    return calls


def test_choices_hash_compute_and_score_their_prompt_once(monkeypatch):
    hashes = count_calls(monkeypatch, hashlib, "sha256")
    looks = count_calls(monkeypatch, Cache, "find")
    choices = [make_request(index, [1] * 401, 1, prompt_logprobs=0) for index in range(6)]
    simulation = run_together(roomy(), *choices)
    assert len(hashes) == 100
    assert sum(sum(plan.counts) for plan in simulation.plans) == 401 + 5
    assert len(looks) == 1 + 2 * 5


def test_a_request_that_waits_for_room_is_not_looked_at_in_every_step(monkeypatch):
    looks = count_calls(monkeypatch, Cache, "find")
    requests = make_request(0, [5] * 9, 12), make_request(1, [6] * 25, 1)
    simulation = run_together(Simulation(capacity(pages=8)), *requests)
    assert len(simulation.plans) > 10 and len(looks) == 3
