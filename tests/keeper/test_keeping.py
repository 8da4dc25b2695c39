"""Real keepers and their memory, and the choice of whether a spare fits. No torch."""

import asyncio
import ctypes
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from inspan.core.protocol.keeping import Kept
from inspan.core.protocol.messages import Incident, Ready, Standby, Start
from inspan.core.protocol.pools import Costs, Full, Memory, StepLimits
from inspan.core.settings import Settings
from inspan.engine.keeping import beside_spare
from inspan.front.replicas import keeping, replica
from inspan.front.replicas.keepers import Keepers
from inspan.keeper.drivers import HostDriver
from inspan.keeper.link import HOST, WEIGHTS, KeeperLink
from inspan.keeper.region import Region, named_memory
from inspan.scheduler.sizing import fit_pools
from tests.capacities import make_capacity

GIB = 1 << 30


def with_keeper(scenario):
    async def run():
        keepers = Keepers(1, print)
        try:
            scenario(keepers, KeeperLink(keepers.addresses[0]))
        finally:
            keepers.hang_up()
            keepers.reap()

    asyncio.run(run())


def test_a_second_region_finds_the_same_bytes_and_a_sleep_leaves_only_host_memory():
    def scenario(keepers, link):
        def addresses(is_inherited):
            region = Region(HostDriver(), link, WEIGHTS, GIB, is_inherited)
            return [region.take(size) for size in (100, 40 << 20, 100)]

        for number, address in enumerate(addresses(False), 1):
            ctypes.memset(address, number, 100)
        assert [ctypes.string_at(at, 100)[-1] for at in addresses(True)] == [1, 2, 3]
        memory, is_fresh = named_memory(link, f"{HOST}tier", 8)
        memory[0] = 7
        keepers.free_devices()
        with pytest.raises(FileNotFoundError):
            addresses(True)
        again, is_fresh_again = named_memory(link, f"{HOST}tier", 8)
        assert (is_fresh, is_fresh_again, again[0]) == (True, False, 7)
        assert named_memory(link, f"{HOST}tier", 16)[1]

    with_keeper(scenario)


def test_a_keeper_answers_only_those_with_its_secret_and_is_told_from_a_stranger():
    def scenario(keepers, link):
        named_memory(link, "cache", 8)
        (address,) = keepers.addresses
        with pytest.raises(ConnectionError):
            KeeperLink(replace(address, secret=b"guess")).get("cache#8")
        with pytest.raises(PermissionError):
            KeeperLink(replace(address, owner=1)).get("cache#8")
        assert not named_memory(link, "cache", 8)[1]

    with_keeper(scenario)


@pytest.mark.parametrize(
    ("free_gib", "host_gib", "length", "has_spare"),
    [
        (60, 8, 8192, True),
        (12, 8, 8192, False),
        (60, 8, 1 << 20, False),
        (1, 8, 8192, False),
        (60, 1, 8192, False),
    ],
)
def test_a_spare_never_costs_context_or_much_of_the_cache(free_gib, host_gib, length, has_spare):
    memory = Memory(True, False, 80 * GIB, free_gib * GIB, (80 - free_gib) * GIB)
    costs = Costs(memory, [(Full(), 2 << 20)], spare_bytes=2 * GIB, host_free=host_gib * GIB)

    def fit(ranks):
        limits = StepLimits(length, 8, 64, 16)
        return fit_pools(Settings(model="m"), limits, ranks, False, lambda _: None)

    reduced = beside_spare([costs], fit)
    assert bool(reduced) == has_spare
    assert not reduced or fit([costs]).pages - fit(reduced).pages == 1024


@pytest.mark.parametrize(
    ("free_gib", "parked_gib", "passes_on", "parks"),
    [(50, 16, True, True), (20, 16, True, False), (1, 16, True, False), (1, 0, False, False)],
)
def test_a_short_host_keeps_less(monkeypatch, free_gib, parked_gib, passes_on, parks):
    monkeypatch.setattr(keeping, "host_memory", lambda: (free_gib * GIB, 64 * GIB))
    lines = []
    kept = keeping.Keeping(None, lines.append)
    kept._keepers = object()
    ready = Ready(make_capacity(64, 8, 64, 16, 4), [], 0)
    kept.holds = replace(ready, kept=[Kept("", parked_gib * GIB, True)])
    assert (kept.can_pass_on(), not lines, kept.may_park()) == (passes_on, passes_on, parks)


def test_a_wake_that_finds_no_room_starts_in_full_once_and_then_fails(monkeypatch):
    engine = Mock()
    monkeypatch.setattr(replica, "EngineLink", lambda say, _: setattr(engine, "say", say) or engine)
    monkeypatch.setattr(keeping, "host_memory", lambda: (50 * GIB, 64 * GIB))
    no_room = Incident(cause="gpu-out-of-memory", seen="", fix="", during="loading")

    async def scenario():
        one = replica.Replica(0, Settings(model="m"), Mock(), lambda _: {})
        ready = Ready(make_capacity(64, 8, 64, 16, 4), [], 0)
        engine.say(replace(ready, kept=[Kept("", GIB, True)]))
        asyncio.get_running_loop().call_soon(engine.say, Standby([]))
        assert await one.sleep(keeps_weights=True)
        one.wake()
        engine.say(no_room)
        while not isinstance(engine.send.call_args[0][0], Start):
            await asyncio.sleep(0.01)
        engine.say(no_room)
        assert one.state == "failed"
        one.reap()

    asyncio.run(scenario())
