"""Window layers' pages. The checks on each step are in simulation.py."""

import random

import pytest

from tests.capacities import make_capacity
from tests.scheduler.simulation import Simulation, make_request

PROMPT = random.Random(1).choices(range(4), k=200)
OTHER = random.Random(2).choices(range(4), k=200)


def simulation_with(window_pages):
    return Simulation(make_capacity(256, 4, 8, 4, 200, window=16, window_pages=window_pages))


def run(simulation, request_id, prompt):
    """Its cached tokens."""
    simulation.add(make_request(request_id, prompt, max_tokens=3))
    simulation.drain()
    return simulation.cached_tokens[request_id]


def test_a_sequence_holds_only_its_window_and_the_steps_in_flight():
    simulation = simulation_with(window_pages=200)
    simulation.add(make_request(0, PROMPT, max_tokens=3))
    held = []
    while not simulation.endings:
        simulation.launch()
        held.append(simulation.scheduler.occupancy)
        simulation.collect()
    assert max(now.used[1] for now in held) == (16 + 2 * 8) // 4
    assert max(now.used[0] for now in held) >= 50


def test_a_second_turn_resumes_in_a_pool_far_shorter_than_the_first():
    simulation = simulation_with(window_pages=8)
    run(simulation, 0, PROMPT[:150])
    assert run(simulation, 1, PROMPT[:150] + simulation.tokens[0] + OTHER[:20]) == 152


@pytest.mark.parametrize("window_pages, cached", [(200, 100), (8, 0)])
def test_a_prefix_is_of_use_only_while_the_window_behind_it_lasts(window_pages, cached):
    simulation = simulation_with(window_pages)
    run(simulation, 0, PROMPT)
    assert run(simulation, 1, PROMPT[:101]) == cached
