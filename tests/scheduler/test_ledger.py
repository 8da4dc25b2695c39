"""Finished pages outlive a scheduler. The mock worker checks every cell that a step reads."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from inspan.core.model.speculation import DraftCosts, Lookup, Speculation
from inspan.scheduler.ledger import Ledger, ledger_bytes
from tests.capacities import make_capacity
from tests.scheduler.simulation import Simulation, make_request
from tests.scheduler.strategies import capacities, requests, stems_of


def lives(capacity, *arguments):
    """Each takes over from the one before, which is killed as it stands."""
    memories, killed = [bytearray(ledger_bytes(pool.size)) for pool in capacity.pools], None
    while True:
        simulation = Simulation(capacity, *arguments)
        simulation.scheduler.inherit(list(map(Ledger, memories)))
        if killed:
            simulation.take_over(killed)
        yield (killed := simulation)


@settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(capacities(), st.sampled_from([(2, 1), (1, 1), (3, 3)]), st.data())
def test_whenever_a_scheduler_is_killed_the_next_reads_only_true_pages(capacity, flight, data):
    length = capacity.max_model_len
    stems = data.draw(st.lists(stems_of(length), min_size=1, max_size=2))
    drafts = data.draw(st.sampled_from([0, 3])) * (flight[1] == 1)
    capacity = replace(capacity, drafts=min(drafts, capacity.max_num_batched_tokens - 1))
    always = DraftCosts(Speculation(capacity.drafts, is_fixed=True, lookup=Lookup()))
    life = lives(capacity, *flight, always)
    for request_id in range(data.draw(st.integers(2, 8))):
        simulation = next(life)
        simulation.add(data.draw(requests(request_id, stems, length)))
        for _ in range(data.draw(st.integers(0, 8))):
            simulation.launch()
            simulation.collect()
        if data.draw(st.booleans()):
            simulation.launch()
    next(life).drain()


def test_a_snapshot_survives_only_once_its_copy_has_ended():
    capacity = make_capacity(64, 2, 32, 4, 16, states=4)
    for steps, cached in [(1, 0), (2, 12)]:
        life = lives(capacity)
        first = next(life)
        first.add(make_request(0, [1] * 20, max_tokens=8))
        for _ in range(steps):
            first.launch()
            first.collect()
        second = next(life)
        second.drain()
        assert second.cached_tokens == {0: cached}
