"""How many drafts are checked, under the costs of a card that is bound by its memory."""

import random

import numpy as np
import pytest

from inspan.core.model.speculation import DraftCosts, Lookup, Mtp, Speculation
from inspan.scheduler.drafts import Record, choose_drafts
from tests.capacities import make_capacity
from tests.scheduler import mock_worker
from tests.scheduler.simulation import Simulation, make_request

SIZES, SECONDS = (1, 2, 32, 129), (5.2, 5.6, 6.3, 12.0)
MTP = DraftCosts(Speculation(4, drafter=Mtp()), False, SIZES, SECONDS, pass_seconds=0.4)
LOOKUP = DraftCosts(Speculation(7, lookup=Lookup()), False, SIZES, SECONDS)


@pytest.fixture(autouse=True)
def _no_faults(monkeypatch):
    monkeypatch.setattr(mock_worker, "_NAN_ODDS", 1 << 40)


def run(chance, streams=1, depth=2):
    """The speed beside plain decoding, and each step's counts."""
    draw = random.Random(0).random
    capacity = make_capacity(400, 128, 512, 16, 4000, drafts=4)
    simulation = Simulation(capacity, depth, draft_costs=MTP, holds=lambda _: draw() < chance)
    length = 300 // streams + 10
    for request_id in range(streams):
        simulation.add(make_request(request_id, [request_id], length))
    simulation.drain()
    counts = [plan.counts for plan in simulation.plans]
    spent = sum(np.interp(sum(own), SIZES, SECONDS) + 0.4 * (max(own) - 1) for own in counts)
    return length * np.interp(streams, SIZES, SECONDS) / spent, counts


@pytest.mark.parametrize("chance, least", [(0.0, 0.97), (0.2, 0.97), (0.8, 2.2)])
def test_good_drafts_gain_and_useless_ones_cost_little(chance, least):
    assert run(chance)[0] > least


def test_a_full_step_checks_none():
    assert {count for own in run(0.9, streams=128)[1] for count in own} == {1}


def test_a_lone_requests_widths_do_not_depend_on_when_results_arrive():
    widths = run(0.3, depth=2)[1]
    assert widths == run(0.3, depth=1)[1] and len({own[0] for own in widths}) > 2


def test_the_likeliest_drafts_get_the_room():
    good, bad = Record(10, held=90, failed=5), Record(10, held=1, failed=50)
    assert choose_drafts(MTP, [bad, good, good], rows=3, room=6) == [0, 3, 3]


def test_a_lookup_drafts_no_more_than_it_has_matched():
    records = [Record(10, held=90, match=match) for match in (0, 4, 16)]
    assert choose_drafts(LOOKUP, records, rows=3, room=100) == [0, 4, 7]
