"""Random arrivals and aborts on a tiny cache. The checks on each step are in simulation.py."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from inspan.core.model.speculation import DraftCosts, Lookup, Speculation
from tests.scheduler.simulation import Simulation, make_request, renumbered
from tests.scheduler.strategies import capacities, requests, stems_of


@settings(
    max_examples=400,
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
    drafts = data.draw(st.sampled_from([0, 1, 3])) * (stages == 1)
    capacity = replace(capacity, drafts=min(drafts, capacity.max_num_batched_tokens - 1))
    always = DraftCosts(Speculation(capacity.drafts, is_fixed=True, lookup=Lookup()))
    simulation = Simulation(capacity, depth, stages, always)
    arrivals = data.draw(st.integers(2, 10))
    for request_id in range(arrivals):
        request = data.draw(requests(request_id, stems, length))
        for choice in range(data.draw(st.sampled_from([1, 1, 1, 3]))):
            simulation.add(renumbered(request, request_id + 100 * choice))
        for event in data.draw(st.lists(st.sampled_from(["step", "step", "abort"]), max_size=5)):
            if event == "abort":
                simulation.abort(data.draw(st.integers(0, request_id + 1)))
            else:
                simulation.collect()
            simulation.launch()
    simulation.drain()

    # Every slot came back: as many small requests as fit are admitted before any step ends.
    fitting = min(capacity.max_num_seqs, capacity.max_num_batched_tokens * depth)
    fitting = min(fitting, *(pool.size for pool in capacity.pools))
    for request_id in range(arrivals, arrivals + fitting):
        simulation.add(make_request(request_id, [0], max_tokens=1))
    simulation.launch()
    assert simulation.scheduler.occupancy.running == fitting
    simulation.drain()
