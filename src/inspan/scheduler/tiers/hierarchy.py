"""The tiers below a device's pools, as the cache and the engine see them."""

from collections.abc import Callable

from inspan.core.protocol.pools import Capacity
from inspan.core.protocol.tiers import TierUse, Transfer, Transferred
from inspan.scheduler.ledger import Ledger
from inspan.scheduler.pages import PagePool
from inspan.scheduler.policy import Has
from inspan.scheduler.tiers.disk import DiskTier
from inspan.scheduler.tiers.host import HostTier
from inspan.scheduler.tiers.tier import Clock, Fetch, Names, Taking, Transfers


class Hierarchy:
    """A prefix comes up one tier at a time, and is then found on the device like any other."""

    def __init__(self, device: list[PagePool], capacity: Capacity, clock: Clock) -> None:
        tiers = capacity.tiers
        assert tiers
        self.is_clearing = False  # a sequence waits for a save, and those after it wait their turn
        self.steps_ended = 0
        self._device = device
        self._transfers = transfers = Transfers(tiers.page_bytes)
        self.host = HostTier(
            device, capacity, transfers, clock, self._offer if tiers.disk else None
        )
        self.disk = DiskTier(self.host.pools, tiers.disk, transfers, clock) if tiers.disk else None
        self._in_memory = [_any_has(*pools) for pools in zip(self.host.pools, device, strict=True)]
        every = zip(self.host.pools, device, self.disk.pools if self.disk else [], strict=False)
        self._anywhere = [_any_has(*pools) for pools in every]

    def open(self, ledgers: list[Ledger], distrusts_from: int) -> None:
        for pool, ledger in zip(self.host.pools, ledgers, strict=False):
            pool.inherit(ledger)
        if self.disk:
            self.disk.open(distrusts_from)

    def fetch(self, needs_of: Callable[[list[Has], int], Names], length: int) -> Fetch | None:
        """What a sequence of `length` pages is to wait for, if there is any and there is room."""
        if disk := self.disk:
            if disk.listing.is_awaited:
                return disk.listing
            most = self.host.pools[0].available
            needs = needs_of(self._anywhere, most) if disk.is_usable else []
            if fetch := self._from_disk(disk, needs) if needs else None:
                return fetch
        needs = needs_of(self._in_memory, length)
        return self._from_host(needs, length) if needs else None

    def note_step(self) -> None:
        self.steps_ended += 1
        if self.disk:
            self.disk.note_step()

    def check_time(self) -> None:
        """Before a plan: sequences wait no longer for a disk that is late."""
        if self.disk:
            self.disk.check_time()

    def clears_way(self, takings: list[Taking], is_pressed: bool = False) -> bool:
        """Whether to wait before so many cached and fresh pages are taken from each pool."""
        waits = [self.host.clears_way(at, *own, is_pressed) for at, own in enumerate(takings)]
        self.is_clearing = any(waits)
        return self.is_clearing

    def take_transfers(self, steps_in_flight: int) -> list[Transfer]:
        self.host.fill_reserves()
        if self.disk:
            self.disk.note_sending(steps_in_flight)
            self.disk.write()
        transfers, self._transfers.unsent = self._transfers.unsent, []
        return transfers

    def complete(self, answer: Transferred) -> None:
        """Once every rank has answered. `failed` has the pages that any of them failed on."""
        self._transfers.end(answer)
        self.is_clearing = False

    def take_use(self) -> TierUse:
        held = {"host": self.host.held_bytes} | (
            {"disk": self.disk.held_bytes} if self.disk else {}
        )
        transfers = self._transfers
        use = TierUse(held, dict(+transfers.moved), dict(+transfers.failed))
        transfers.moved.clear()
        transfers.failed.clear()
        return use

    def _from_disk(self, disk: DiskTier, needs: Names) -> Fetch | None:
        pools = zip(self._device, needs, strict=True)
        needs = [[name for name in names if not pool.has(name)] for pool, names in pools]
        parts = disk.divide(needs)
        if fetch := disk.underway(needs):
            return fetch
        is_lacking = any(lacking for _, lacking in parts)
        return disk.fetch(needs) if is_lacking and _fit(self.host.pools, parts) else None

    def _from_host(self, needs: Names, length: int) -> Fetch | None:
        if fetch := self.host.underway(needs):
            return fetch
        parts = self.host.divide(needs)
        whole = parts[0][0], length - len(parts[0][0])  # or they would be evicted before it runs
        if not _fit(self._device, [whole, *parts[1:]]) or self.clears_way(parts):
            return None
        return self.host.fetch(needs)

    def _offer(self, index: int, name: bytes) -> None:
        assert self.disk
        self.disk.offer(index, name)


def _fit(pools: list[PagePool], takings: list[Taking]) -> bool:
    return all(pool.claim(*own) <= pool.available for pool, own in zip(pools, takings, strict=True))


def _any_has(*pools: PagePool) -> Has:
    first, second, *third = (pool.has for pool in pools)
    return lambda name: first(name) or second(name) or any(has(name) for has in third)
