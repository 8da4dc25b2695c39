"""Random arrivals and aborts on a tiny cache. The checks on each step are in simulation.py."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from inspan.core.messages import Capacity
from inspan.scheduler.states import UNSETTLED_TOKENS
from tests.scheduler.mock_worker import VOCABULARY
from tests.scheduler.simulation import Simulation, make_image, make_request

TOKENS = st.integers(0, VOCABULARY - 1)
LARGEST_IMAGE = 5


@st.composite
def capacities(draw):
    page_size = draw(st.sampled_from([2, 1, 4]))
    has_state = draw(st.booleans())
    length = draw(st.integers(6, 20)) + has_state * UNSETTLED_TOKENS
    capacity = Capacity(
        max_model_len=length,
        max_num_seqs=draw(st.sampled_from([4, 6, 2, 1])),
        max_num_batched_tokens=draw(st.sampled_from([5, 3, 32, 2, 1])),
        page_size=page_size,
        pages=-(-length // page_size) + draw(st.sampled_from([0, 1, 3, 8])),
        window=draw(st.sampled_from([0, 0, 0, 1, 3, 4, 6])),
    )
    if has_state:
        spare = draw(st.sampled_from([0, 1, 3, 20]))
        capacity = replace(capacity, states=capacity.max_num_seqs + spare)
    if draw(st.sampled_from([False, False, True])):
        step_tokens = max(capacity.max_num_batched_tokens, LARGEST_IMAGE)
        capacity = replace(capacity, whole_image=LARGEST_IMAGE, max_num_batched_tokens=step_tokens)
    spare = draw(st.sampled_from([0, 1, 4, 20]))
    return replace(capacity, window_pages=capacity.window and capacity.least_window_pages + spare)


@st.composite
def stems_of(draw, length):
    """Tokens that prompts begin with, and the start and length of each image among them."""
    spans, end = [], 0
    for gap, size in draw(st.lists(st.tuples(TOKENS, st.integers(1, LARGEST_IMAGE)), max_size=3)):
        spans.append((end + gap, size))
        end += gap + size
    return draw(st.lists(TOKENS, min_size=length, max_size=length)), spans


@st.composite
def requests(draw, request_id, stems, length):
    stem, spans = draw(st.sampled_from(stems))
    stem = stem[: length - draw(st.integers(0, length))]
    prompt = (stem + draw(st.lists(TOKENS, min_size=0 if stem else 1, max_size=3)))[: length - 1]
    content = draw(st.sampled_from(["cat", "cat", "dog"]))
    room = length - len(prompt)
    return make_request(
        request_id,
        prompt,
        max_tokens=draw(st.just(room) | st.integers(1, room)),
        stop_tokens=draw(st.sampled_from([(), (), (0,)])),
        flavour=draw(st.integers(0, 1)),
        prompt_logprobs=draw(st.sampled_from([None, None, 0])),
        images=tuple(make_image(*span, content) for span in spans if sum(span) <= len(prompt)),
    )


@settings(
    max_examples=700,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(capacities(), st.sampled_from([(2, 1), (2, 1), (1, 1), (2, 2), (3, 3)]), st.data())
def test_any_traffic_ends_as_if_undisturbed_and_leaks_nothing(capacity, flight, data):
    depth, stages = flight
    length = capacity.max_model_len
    stems = data.draw(st.lists(stems_of(length), min_size=1, max_size=3))
    simulation = Simulation(capacity, depth, stages)
    arrivals = data.draw(st.integers(2, 10))
    for request_id in range(arrivals):
        simulation.add(data.draw(requests(request_id, stems, length)))
        for event in data.draw(st.lists(st.sampled_from(["step", "step", "abort"]), max_size=5)):
            if event == "abort":
                simulation.abort(data.draw(st.integers(0, request_id + 1)))
            else:
                simulation.collect()
            simulation.launch()
    simulation.drain()

    # Every slot came back: as many small requests as fit are admitted before any step ends.
    fitting = min(capacity.max_num_seqs, capacity.pages, capacity.max_num_batched_tokens * depth)
    fitting = min(fitting, capacity.window_pages or fitting)
    for request_id in range(arrivals, arrivals + fitting):
        simulation.add(make_request(request_id, [0], max_tokens=1))
    simulation.launch()
    assert simulation.scheduler.occupancy.running == fitting
    simulation.drain()
