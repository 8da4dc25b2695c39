"""Prompts with images. The checks on each step are in mock_worker.py."""

import itertools

import pytest

from inspan.core.protocol.pools import StepLimits, Window
from inspan.scheduler.sizing import least_window_pages
from tests.capacities import make_capacity
from tests.scheduler.simulation import Simulation, make_image, make_request

PROMPT = [1] * 30


def simulation_with(whole_image=0, step_tokens=8):
    return Simulation(make_capacity(64, 4, step_tokens, 4, 100, whole_image=whole_image))


def run(simulation, *images, prompt=PROMPT, **rest):
    """Its cached tokens, and where the images begin whose pixels were sent."""
    request_id, simulation.plans = len(simulation.tokens), []
    simulation.add(make_request(request_id, prompt, 1, images=images, **rest))
    simulation.drain()
    sent = [image.start for plan in simulation.plans for _, image in plan.images]
    return simulation.cached_tokens[request_id], sent


def test_a_prefix_ends_at_the_first_image_that_differs():
    simulation = simulation_with()
    assert run(simulation, make_image(2, 8), make_image(13, 8)) == (0, [2, 13])
    assert run(simulation, make_image(2, 8), make_image(13, 8)) == (28, [])
    assert run(simulation, make_image(2, 8), make_image(13, 8, "dog")) == (12, [13])
    assert run(simulation, make_image(3, 8), make_image(13, 8)) == (0, [3, 13])


@pytest.mark.parametrize("whole_image, cached", [(0, 12), (8, 4)])
def test_only_a_one_way_image_is_resumed_in_its_middle(whole_image, cached):
    simulation = simulation_with(whole_image)
    run(simulation, make_image(6, 8))
    assert run(simulation, make_image(6, 8), prompt=[*PROMPT[:14], 2, 2]) == (cached, [6])


def test_a_step_stops_short_of_a_two_way_image_that_it_has_no_room_for():
    simulation = simulation_with(whole_image=8)
    run(simulation, make_image(3, 8))
    assert [plan.counts for plan in simulation.plans[:2]] == [[3], [8]]


def test_two_way_images_larger_than_the_window_get_through_its_smallest_pool():
    least = least_window_pages(Window(4), StepLimits(64, 4, 12, 4, whole_image=12))
    for starts in itertools.product([0, 3, 13], repeat=3):
        simulation = Simulation(make_capacity(64, 4, 12, 4, 100, 4, least, whole_image=12))
        for request_id, start in enumerate(starts):
            images = (make_image(start, 12),)
            simulation.add(make_request(request_id, [request_id] * 30, 3, images=images))
        simulation.drain()


def test_only_requests_with_the_same_salt_share_a_prefix():
    simulation = simulation_with()
    cached = [run(simulation, cache_salt=salt)[0] for salt in ("", "ann", "bob", "ann")]
    assert cached == [0, 0, 0, 28]
