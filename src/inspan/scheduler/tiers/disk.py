"""The tier on disk, which is written from the host's and read into it."""

import time
from collections import deque
from functools import partial

from inspan.core.protocol.tiers import Transfer, Transferred
from inspan.scheduler.pages import PagePool
from inspan.scheduler.tiers.tier import Clock, Fetch, Names, Tier, Transfers

_MOST_WRITES = 2  # in flight
_HELD_PARTS = 8  # a write holds at most one such part of the host's pool
PATIENCE_SECONDS = 2.0
LEAST_BYTES_A_SECOND = 100e6


class DiskTier(Tier):
    """It holds none of the device's pages, and nobody waits for it once it has fallen behind."""

    FETCH = "read"
    BATCH_BYTES = 32 << 20

    def __init__(
        self, host: list[PagePool], sizes: tuple[int, ...], transfers: Transfers, clock: Clock
    ) -> None:
        super().__init__(host, sizes, transfers, clock)
        self.listing = Fetch(transfers=len(sizes))
        self._fetches: list[Fetch] = []  # that have yet to end
        self._late_at = 0.0
        self._is_late = False
        self._unwritten: list[deque[bytes]] = [deque(maxlen=pool.size) for pool in host]
        self._writes = 0

    @property
    def is_usable(self) -> bool:
        """For a new fetch."""
        return not (self._is_late or self.listing.transfers)

    def open(self, distrusts_from: int) -> None:
        """Ask what the files hold."""
        self._await(self.listing)
        for index in range(len(self.pools)):
            transfer = Transfer(0, "list", index, date=distrusts_from)
            self._transfers.begin(transfer, partial(self._listed, index))

    def offer(self, index: int, name: bytes) -> None:
        if (known := self.pools[index].find(name)) is None:
            self._unwritten[index].append(name)
        else:
            self.pools[index].touch(known)

    def fetch(self, needs: Names) -> Fetch:
        self._await(fetch := super().fetch(needs))
        return fetch

    def note_sending(self, steps_in_flight: int) -> None:
        for fetch in self._fetches:
            if fetch.steps_before is None:
                fetch.steps_before = steps_in_flight

    def note_step(self) -> None:
        """A worker may hear of a fetch only once the earlier steps have ended, as on a CPU."""
        if self._fetches and self._fetches[0].steps_before:
            self._late_at = self._clock() + PATIENCE_SECONDS
        for fetch in self._fetches:
            fetch.steps_before = fetch.steps_before and fetch.steps_before - 1

    def check_time(self) -> None:
        if self._fetches and self._fetches[0].steps_before == 0 and self._clock() > self._late_at:
            self._is_late = True
            for fetch in self._fetches:
                fetch.is_awaited = False

    def write(self) -> None:
        self._grow_again()
        for index, names in enumerate(self._unwritten):
            while names and self._writes < _MOST_WRITES and not self._fetches:
                if not self._write_some(index, names):
                    break

    def _write_some(self, index: int, waiting: deque[bytes]) -> bool:
        host, own = self._upper[index], self.pools[index]
        room = min(self._batches[index], own.available, max(host.size // _HELD_PARTS, 1))
        pages: dict[bytes, int] = {}
        while waiting and len(pages) < room:
            page = host.find(name := waiting.popleft())
            if page is not None and own.find(name) is None:
                pages[name] = page
        if pages:
            sources, targets = host.acquire([*pages.values()], 0), own.acquire([], len(pages))
            transfer = Transfer(0, "write", index, sources, targets, [*pages], time.time_ns())
            self._transfers.begin(transfer, partial(self._written, transfer))
            self._writes += 1
        return bool(pages)

    def _written(self, transfer: Transfer, answer: Transferred) -> None:
        failed = set(answer.failed)
        for page, name in zip(transfer.lower, transfer.names, strict=True):
            if page not in failed:
                self.pools[transfer.pool].publish(page, name)
        self._settle(transfer.pool, transfer.lower, answer)
        self._upper[transfer.pool].release(transfer.upper[::-1])
        self._writes -= 1

    def _listed(self, index: int, answer: Transferred) -> None:
        pool = self.pools[index]
        pool.restore([entry for entry in answer.listed if entry[0] < pool.size])
        for name in self._upper[index].names:  # what an earlier scheduler had no time to write
            self.offer(index, name)
        self.listing.transfers -= 1
        self.listing.is_awaited &= bool(self.listing.transfers)
        self._note_progress(0)

    def _after_fetching(self, fetch: Fetch, transfer: Transfer, answer: Transferred) -> None:
        super()._after_fetching(fetch, transfer, answer)
        self._note_progress(len(transfer.lower) * self._transfers.page_bytes[transfer.pool])

    def _await(self, fetch: Fetch) -> None:
        if not self._fetches:
            self._late_at = self._clock() + PATIENCE_SECONDS
        self._fetches.append(fetch)

    def _note_progress(self, size: int) -> None:
        earned = self._late_at + size / LEAST_BYTES_A_SECOND
        self._late_at = min(earned, self._clock() + PATIENCE_SECONDS)
        self._fetches = [fetch for fetch in self._fetches if fetch.transfers]
        self._is_late &= bool(self._fetches)
