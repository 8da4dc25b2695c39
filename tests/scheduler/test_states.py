"""Recurrent state. The checks on each step are in mock_worker.py."""

import random

import pytest
from msgspec.structs import replace

from inspan.core.model.speculation import DraftCosts, Lookup, Speculation
from inspan.scheduler.scheduler import Scheduler
from tests.capacities import make_capacity
from tests.scheduler import mock_worker
from tests.scheduler.simulation import Simulation, make_request

TEXT = random.Random(1).choices(range(10, 99), k=400)
OPENING = [5, 6, 7, 8]  # as an empty <think> block, which the next turn lacks


def capacity(states=16, seqs=4, step_tokens=512):
    return make_capacity(512, seqs, step_tokens, 16, 200, states=states)


def run(simulation, *prompts):
    """Their cached tokens, when they arrive together."""
    ids = range(len(simulation.tokens), len(simulation.tokens) + len(prompts))
    for request_id, prompt in zip(ids, prompts, strict=True):
        simulation.add(make_request(request_id, prompt, max_tokens=2))
    simulation.drain()
    return [simulation.cached_tokens[request_id] for request_id in ids]


def snapshots(simulation):
    return sum(len(plan.copies) - len(plan.admissions) for plan in simulation.plans)


@pytest.mark.parametrize("length, cached", [(100, 96), (94, 80)])
def test_a_second_turn_resumes_though_the_first_prompts_end_is_gone(length, cached):
    simulation = Simulation(capacity())
    run(simulation, TEXT[:length] + OPENING)
    assert run(simulation, TEXT[:150] + OPENING) == [cached]
    assert snapshots(simulation) == 2


def test_a_system_prompt_gets_a_snapshot_once_two_requests_have_shared_it():
    simulation = Simulation(capacity())
    cached = [run(simulation, TEXT[:64] + [user] * 40) for user in range(3)]
    assert cached == [[0], [0], [64]]


@pytest.mark.parametrize("step_tokens", [48, 512])
def test_a_crowd_computes_its_system_prompt_only_twice(step_tokens):
    prompts = [TEXT[:64] + [user] * 40 for user in range(4)]
    assert run(Simulation(capacity(step_tokens=step_tokens)), *prompts) == [0, 0, 64, 64]


def test_a_long_document_is_not_read_again_for_another_question():
    simulation = Simulation(capacity(step_tokens=128))
    run(simulation, TEXT[:300] + [1] * 40)
    assert run(simulation, TEXT[:300] + [2] * 40) == [256]


def test_equal_prompts_that_arrive_together_are_computed_once():
    assert run(Simulation(capacity(step_tokens=32)), *[TEXT[:110]] * 3) == [0, 96, 96]


def test_the_snapshot_that_was_used_longest_ago_is_evicted():
    simulation = Simulation(capacity(states=3, seqs=1))
    first, second, third = TEXT[:30], TEXT[30:60], TEXT[61:91]
    order = [first, second, first, third, first, second]
    assert [run(simulation, prompt)[0] for prompt in order] == [0, 0, 16, 0, 16, 0]


def test_without_prefix_caching_a_prompt_is_not_cut():
    scheduler = Scheduler(capacity(), reuses_pages=False)
    scheduler.add(make_request(0, TEXT, 1))
    plan = scheduler.plan()
    assert (plan.counts, [copy.source for copy in plan.copies]) == ([len(TEXT)], [None])


def test_a_prompt_that_stops_for_a_snapshot_does_not_hold_up_a_later_requests_stream():
    simulation = Simulation(capacity(step_tokens=32))
    run(simulation, TEXT[:16] + [1] * 20)
    simulation.add(make_request(1, TEXT[:300], max_tokens=1))
    simulation.add(make_request(2, [3, 2, 1], max_tokens=4))
    simulation.drain()  # which checks that no step lacks a decoding row
    assert [plan.counts for plan in simulation.plans[3:7]] == [[29, 3]] + [[1, 31]] * 3


def test_on_a_gpu_a_short_prompt_takes_one_step_and_no_snapshot():
    simulation = Simulation(replace(capacity(), graph_tokens=256))
    run(simulation, TEXT[:250])
    assert (simulation.plans[0].counts, snapshots(simulation)) == ([250], 0)
    run(simulation, TEXT[:300])
    assert snapshots(simulation) == 1


@pytest.mark.parametrize("depth, stages, drafts", [(2, 1, 0), (2, 2, 0), (2, 1, 2), (1, 1, 2)])
def test_an_agents_next_turn_resumes_within_its_last_reply(depth, stages, drafts, monkeypatch):
    monkeypatch.setattr(mock_worker, "_NAN_ODDS", 1 << 32)
    always = DraftCosts(Speculation(drafts, is_fixed=True, lookup=Lookup()))
    simulation = Simulation(replace(capacity(states=7), drafts=drafts), depth, stages, always)
    run(simulation, TEXT[200:240])
    simulation.add(make_request(1, TEXT[:40], max_tokens=300))
    simulation.drain()
    (cached,) = run(simulation, TEXT[:40] + simulation.tokens[1] + OPENING)
    assert cached >= (272 if drafts else 336)
    assert run(simulation, TEXT[200:250]) == [32], "a reply must hold one snapshot, not many"


def test_drafts_that_always_hold_do_not_leap_over_every_snapshot(monkeypatch):
    """And the widths are the same whether or not a step has ended when the next is planned."""
    monkeypatch.setattr(mock_worker, "_NAN_ODDS", 1 << 32)
    always, widths = DraftCosts(Speculation(7, is_fixed=True, lookup=Lookup())), []
    for depth in (1, 2):
        simulation = Simulation(replace(capacity(), drafts=7), depth, 1, always, lambda _: True)
        simulation.add(make_request(0, TEXT[:40], max_tokens=300))
        simulation.drain()
        widths.append([plan.counts for plan in simulation.plans[:36]])
        assert run(simulation, TEXT[:40] + simulation.tokens[0] + OPENING)[0] >= 304
    assert widths[0] == widths[1] and widths[0].count([8]) == 33
