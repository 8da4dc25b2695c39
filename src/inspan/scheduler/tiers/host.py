"""The tier in host memory, which takes a pool's idle pages shortly before they are evicted."""

from collections.abc import Callable
from functools import partial

from inspan.core.protocol.pools import Capacity
from inspan.core.protocol.tiers import Transfer, Transferred
from inspan.scheduler.pages import PagePool
from inspan.scheduler.tiers.tier import Clock, Fetch, Tier, Transfers

_MOST_SAVES = 2  # in flight, which keeps the bus busy and holds up a load only briefly
_RESERVE_PARTS = 4


class HostTier(Tier):
    """Each pool keeps a reserve of pages that are blank or saved, so that few wait for a save.

    A save does not hold its pages. A running sequence may take one at any time, and the copy is
    then thrown away. `on_kept` hears of each name that the device need no longer keep.
    """

    FETCH = "load"
    BATCH_BYTES = 128 << 20
    FETCH_BATCHES = 4  # since the bus idles between transfers

    def __init__(
        self,
        device: list[PagePool],
        capacity: Capacity,
        transfers: Transfers,
        clock: Clock,
        on_kept: Callable[[int, bytes], None] | None,
    ) -> None:
        assert capacity.tiers
        super().__init__(device, capacity.tiers.host, transfers, clock)
        self.saves = 0  # in flight
        self._on_kept = on_kept
        self._unsaved = [0] * len(device)  # the pages of those
        self._rounds = 0
        longest = -(-capacity.max_model_len // capacity.page_size)
        self._reserves = [
            min(min(pool.size, own.size) // _RESERVE_PARTS, longest)
            for pool, own in zip(device, self.pools, strict=True)
        ]
        if on_kept:  # a disk is to have every page, since a server may end at any time
            self._reserves = [2 * pool.size for pool in device]

    @property
    def is_loading(self) -> bool:
        return bool(self._coming)

    def fill_reserves(self) -> None:
        for index, reserve in enumerate(self._reserves):
            # Not at every step, as a transfer has a cost of its own.
            if reserve - self._upper[index].expendable > min(reserve // 4, self._batches[index]):
                self._save(index, reserve)

    def clears_way(self, index: int, cached: list[int], fresh: int, is_pressed: bool) -> bool:
        """Whether to wait for a save, before these are taken from a pool.

        A quick device fills pages sooner than the host finds memory for them. Under pressure the
        oldest are then given up, as long as enough stay idle for the tier to go on growing.
        """
        pool = self._upper[index]
        needed = fresh + sum(map(pool.is_leaving, cached))
        self._save(index, needed)
        has_plenty = pool.available - needed >= self._reserves[index]
        if is_pressed and has_plenty and self.pools[index].is_growing:
            return False
        return bool(self.saves) and min(needed, pool.available) > (
            pool.expendable - self._unsaved[index]
        )

    def keep_all(self) -> None:
        """From now on save every idle page, or the newest if not all fit."""
        for index, (pool, own) in enumerate(zip(self._upper, self.pools, strict=True)):
            for _ in range(pool.available - pool.expendable - own.size):
                pool.let_go(0)
            self._reserves[index] = 2 * pool.size

    def _save(self, index: int, expendable: int) -> None:
        pool, own, batch = self._upper[index], self.pools[index], self._batches[index]
        self._grow_again()
        while self.saves < _MOST_SAVES:
            self._rounds += 1
            pages: list[int] = []
            names, room = [], min(own.available, batch)
            for _ in range(min(expendable, pool.available) - pool.expendable):
                if len(pages) >= room:
                    break
                page, name = pool.let_go(self._rounds)
                if (known := own.find(name)) is None:
                    pages.append(page)
                    names.append(name)
                else:
                    own.touch(known)
                    self._note(index, known, name)
            if not pages:
                return
            transfer = Transfer(0, "save", index, pages, own.acquire([], len(pages)))
            self._transfers.begin(transfer, partial(self._saved, transfer, names, self._rounds))
            self._unsaved[index] += len(pages)
            self.saves += 1

    def _saved(
        self, transfer: Transfer, names: list[bytes], turn: int, answer: Transferred
    ) -> None:
        index, failed = transfer.pool, set(answer.failed)
        pool, own = self._upper[index], self.pools[index]
        for page, target, name in zip(transfer.upper, transfer.lower, names, strict=True):
            if pool.is_untouched_since(page, turn) and target not in failed:
                own.publish(target, name)
                self._note(index, target, name)
        self._settle(index, transfer.lower, answer)
        self._unsaved[index] -= len(names)
        self.saves -= 1

    def _note(self, index: int, page: int, name: bytes) -> None:
        self.pools[index].date(page)
        if self._on_kept:
            self._on_kept(index, name)

    def _after_fetching(self, fetch: Fetch, transfer: Transfer, answer: Transferred) -> None:
        super()._after_fetching(fetch, transfer, answer)
        for page in transfer.lower:  # the device has it now, so this copy is worth least
            self.pools[transfer.pool].demote(page)
