"""Pages on the host and the disk. The mock worker checks every cell that a step reads."""

import random
import time

import pytest
from msgspec.structs import replace

from inspan.core.errors import InspanError
from inspan.core.model.speculation import DraftCosts, Lookup, Speculation
from inspan.core.protocol.pools import Capacity, Costs, Full, Memory, Pool, State, Window
from inspan.core.protocol.tiers import Tiers
from inspan.core.settings import Settings
from inspan.scheduler import states
from inspan.scheduler.sizing import least_window_pages
from inspan.scheduler.tiers.sizing import fit_tiers
from tests.capacities import make_capacity
from tests.scheduler.simulation import Simulation, make_image, make_request, renumbered
from tests.scheduler.tiered_simulation import Machine

GIB = 1 << 30


def tiered(capacity, host=64, disk=0):
    count = len(capacity.pools)
    return replace(
        capacity, tiers=Tiers("", (1,) * count, (host,) * count, (disk,) * count * (disk > 0))
    )


def random_machine(seed):
    pick = random.Random(seed).choice
    size, length, seqs = pick([1, 2, 4]), pick([12, 20, 28]), pick([1, 2, 4])
    depth, stages = pick([(2, 1), (2, 1), (1, 1), (3, 3)])
    drafts, whole_image = pick([0, 3]) * (stages == 1), pick([0, 0, 4])
    capacity = Capacity(length, seqs, pick([5, 32]), size, whole_image, drafts=drafts, pools=())
    pools = [Pool(Full(), -(-length // size) + pick([0, 1, 6]))]
    for window in pick([[], [], [Window(3)], [Window(6)]]):
        pools.append(Pool(window, least_window_pages(window, capacity) + pick([0, 2, 8])))
    pools += [Pool(State(), seqs + pick([0, 1, 3, 6]))] * pick([0, 1])
    capacity = tiered(replace(capacity, pools=tuple(pools)), pick([0, 3, 12, 80]), pick([0, 5, 80]))
    always = DraftCosts(Speculation(drafts, is_fixed=True, lookup=Lookup()))
    return Machine(capacity, depth, stages, always, seed=seed, failures=pick([0, 0, 0.1]))


def run_random_traffic(machine):
    """Prompts go on from earlier prompts and replies."""
    chance, length = machine.random, machine.capacity.max_model_len
    simulation, texts = machine.start(), [[first] * 6 for first in range(3)]
    for request_id in range(14):
        text = chance.choice(texts) + chance.choices(range(4), k=chance.randint(1, 6))
        prompt = text[: length - chance.randint(1, 4)]
        images = (make_image(1, 4, chance.choice(["cat", "dog"])),) * (prompt[0] == 2)
        most = chance.randint(1, length - len(prompt))
        request = make_request(request_id, prompt, most, images=images)
        for choice in range(chance.choice([1, 1, 1, 3])):
            simulation.add(renumbered(request, request_id + 100 * choice))
        for _ in range(chance.choice([1, 5, 30])):
            simulation.launch()
            simulation.collect()
        texts.append(prompt + simulation.tokens[request_id])
        match chance.choice(["abort", "kill", "sleep", "restart", "disk", "time", *"......"]):
            case "abort":
                simulation.abort(request_id)
            case "kill":
                simulation.launch()
                simulation = machine.start()
            case "sleep":
                simulation.sleep()
                simulation = machine.start(loses=["device"])
            case "restart":
                simulation = machine.start(loses=["device", "host"])
            case "disk":
                simulation.is_disk_hung ^= True
            case "time":
                simulation.now += 100
    simulation.drain()


def test_whatever_happens_to_transfers_every_page_is_true_and_nothing_leaks(monkeypatch):
    monkeypatch.setattr(states, "LEAST_STRIDE", 3)
    monkeypatch.setattr(states, "_MOST_OVERDUE", 2)
    moved = dict.fromkeys(["save", "load", "write", "read"], 0)
    for seed in range(100):
        print(seed)
        run_random_traffic(machine := random_machine(seed))
        moved = {way: count + machine.moved[way] for way, count in moved.items()}
    assert min(moved.values()) > 200, moved


def cached(simulation, *firsts, length=41):
    """Of prompts that come one after another."""
    found = []
    for first in firsts:
        request_id = len(simulation.tokens)
        simulation.add(make_request(request_id, range(first, first + length), 1))
        simulation.drain()
        found.append(simulation.cached_tokens[request_id])
    return found


def small(pages=12, host=64, disk=0, **pools):
    return Machine(tiered(make_capacity(48, 1, 64, 4, pages, **pools), host, disk))


@pytest.mark.parametrize(
    ("pools", "skipped"), [({}, 40), ({"window": 8, "window_pages": 4}, 40), ({"states": 2}, 32)]
)
def test_a_prompt_comes_back_though_each_takes_the_whole_device(pools, skipped):
    assert cached(small(**pools).start(), 100, 200, 300, 100, 200) == [0, 0, 0, skipped, skipped]


def test_nothing_moves_while_the_device_has_room():
    machine = small(pages=60)
    assert cached(machine.start(), 100, 200, 300, 100) == [0, 0, 0, 40]
    assert not machine.moved


def test_a_backlog_loses_no_page_though_each_is_taken_as_soon_as_it_is_free():
    simulation = small().start()
    for at in range(4):
        simulation.add(make_request(at, range(100 * at, 100 * at + 41), 2))
    simulation.drain()
    assert cached(simulation, 0, 100, 200) == [40] * 3


@pytest.mark.parametrize(("host", "prompts", "begun"), [(400, 8, 6), (400, 4, 3), (48, 8, 3)])
def test_a_tier_that_is_still_growing_leaves_no_step_short(host, prompts, begun):
    """Three prompts fit the reserve. The last in the queue waits, as all do once it is grown."""
    simulation = Machine(tiered(make_capacity(48, 8, 96, 4, 60), host)).start()
    cached(simulation, *range(0, 3000, 100), length=17)
    for at in range(prompts):
        simulation.add(make_request(100 + at, range(5000 + 100 * at, 5016 + 100 * at), 2))
    first = len(simulation.plans)
    simulation.launch()
    assert len(simulation.plans[first].admissions) == begun
    simulation.drain()


def test_the_host_keeps_the_newest_pages_through_one_sleep_after_another():
    machine = small(host=25)
    simulation = machine.start()
    for first in (100, 200, 300, 400):
        cached(simulation, first)
        simulation.sleep()
        simulation = machine.start(loses=["device"])
    assert cached(simulation, 400, 300, 100) == [40, 40, 0]


def test_choices_of_one_prompt_load_it_once():
    machine = Machine(tiered(make_capacity(48, 4, 64, 4, 14)))
    cached(simulation := machine.start(), 100)
    simulation.sleep()
    simulation = machine.start(loses=["device"])
    for choice in range(3):
        simulation.add(make_request(choice, range(100, 141), 1))
    simulation.drain()
    assert machine.moved["load"] == 10 and set(simulation.cached_tokens.values()) == {40}


def test_a_stream_goes_on_while_another_prompt_waits_for_a_disk_that_hangs():
    machine = Machine(tiered(make_capacity(48, 2, 64, 4, 24), disk=64))
    cached(machine.start(), 100)
    cached(simulation := machine.start(loses=["device", "host"]), 200, length=2)
    simulation.is_disk_hung = True
    simulation.add(make_request(1, range(100, 141), 1))
    simulation.add(make_request(2, [1], 3))
    simulation.launch()
    assert simulation.plans[-1].counts == [1] and simulation.scheduler.occupancy.waiting == 1
    simulation.drain()
    assert simulation.cached_tokens[1] == 0
    simulation.is_disk_hung = False
    assert cached(simulation, 200, 300, 400, 100) == [0, 0, 0, 40]


def test_the_time_of_earlier_steps_is_not_held_against_the_disk():
    machine = Machine(tiered(make_capacity(48, 2, 64, 4, 24), disk=64))
    cached(machine.start(), 100)
    cached(simulation := machine.start(loses=["device", "host"]), 200, length=2)
    simulation.add(make_request(1, [1], 2))
    simulation.add(make_request(2, range(100, 141), 1))
    for _ in range(2):
        simulation.launch()
        simulation.now += 30
        Simulation.collect(simulation)
    simulation.drain()
    assert simulation.cached_tokens[2] == 40


def test_a_prompt_longer_than_the_hosts_pool_is_read_in_parts():
    machine = small(disk=64)
    cached(machine.start(), 100)
    machine.capacity = tiered(machine.capacity, host=5, disk=64)
    assert cached(machine.start(loses=["device", "host"]), 100) == [40]


def test_what_went_to_disk_since_a_distrusted_start_is_dropped():
    machine = small(disk=64)
    cached(simulation := machine.start(), 100)
    since = time.time_ns()
    cached(simulation, 200)
    assert cached(machine.start(["device", "host"], distrusts_from=since), 200, 100) == [0, 40]


def test_a_host_that_was_short_of_memory_is_tried_again_later():
    machine = small()
    machine.failures = 1
    simulation = machine.start()
    assert cached(simulation, 100, 200, 100) == [0, 0, 4]  # one page was left on the device
    machine.failures, simulation.now = 0, 61
    assert cached(simulation, 300, 400, 300) == [0, 0, 40]


def sized(models=1, is_hosts=False, **settings):
    """The GiB on the host and the disk, with 64 free and 16 on two ranks' devices."""
    capacity = make_capacity(4096, 8, 512, 16, 4096, states=128)
    page_bytes = [(Full(), 1 << 20), (State(), 32 << 20)]
    rank = Costs(Memory(True, is_hosts, 0, 0, 0), page_bytes, host_free=64 * GIB)
    tiers = fit_tiers(Settings(model="", **settings), capacity, [rank, rank], "", models)
    return tiers and [
        round(sum(map(int.__mul__, sizes, tiers.page_bytes)) / GIB, 1)
        for sizes in (tiers.host, tiers.disk)
    ]


def test_the_default_bounds_hold_for_all_models_and_replicas_together():
    assert sized() == [16, 0] and sized(is_hosts=True) == [12, 0]
    assert sized(models=2, data_parallel_size=2, kv_disk_dir="kv") == [4, 15.8]
    assert sized(models=2, kv_offloading_size=10) == [10, 0]
    assert sized(kv_offloading_size=0) is sized(enable_prefix_caching=False) is None
    with pytest.raises(InspanError, match=r"is 65 GiB, and 64\.00 GiB of host memory is free"):
        sized(kv_offloading_size=65)
