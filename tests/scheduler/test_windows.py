"""Window layers' pages. The checks on each step are in simulation.py."""

import random

import pytest

from inspan.core.messages import Capacity
from inspan.worker.sizing import TokenBytes, split_pages
from tests.scheduler.simulation import Simulation, make_request

PROMPT = random.Random(1).choices(range(4), k=200)
OTHER = random.Random(2).choices(range(4), k=200)


def simulation_with(window_pages):
    return Simulation(Capacity(256, 4, 8, 4, 200, window=16, window_pages=window_pages))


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
    assert max(now.window_pages_used for now in held) == (16 + 2 * 8) // 4
    assert max(now.pages_used for now in held) >= 50


def test_a_second_turn_resumes_in_a_pool_far_shorter_than_the_first():
    simulation = simulation_with(window_pages=8)
    run(simulation, 0, PROMPT[:150])
    assert run(simulation, 1, PROMPT[:150] + simulation.tokens[0] + OTHER[:20]) == 152


@pytest.mark.parametrize("window_pages, cached", [(200, 100), (8, 0)])
def test_a_prefix_is_of_use_only_while_the_window_behind_it_lasts(window_pages, cached):
    simulation = simulation_with(window_pages)
    run(simulation, 0, PROMPT)
    assert run(simulation, 1, PROMPT[:101]) == cached


GEMMA_4B = TokenBytes(5 * 4096, 29 * 4096)
LIMITS = Capacity(131072, 256, 2048, 16, 1, window=1024)


@pytest.mark.parametrize("token_bytes", [GEMMA_4B, TokenBytes(0, 4096), TokenBytes(4096, 0)])
@pytest.mark.parametrize("pages", [0, 64, 65, 400, 2000, 30_000])
def test_a_split_fits_and_loses_no_length(pages, token_bytes):
    full, window = split_pages(pages, token_bytes, LIMITS)
    assert full * token_bytes.full + window * token_bytes.window <= pages * sum(token_bytes)
    assert full >= pages
    assert window >= min(full, LIMITS.window_span)


def test_gemma_has_its_whole_context_in_4_gib_where_one_pool_would_need_17():
    pages = (4 << 30) // (16 * sum(GEMMA_4B))
    assert split_pages(pages, GEMMA_4B, LIMITS)[0] * 16 >= LIMITS.max_model_len
