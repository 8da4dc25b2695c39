"""What the host's tier and the disk's have in common: pools below other pools, and transfers."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from inspan.core.protocol.tiers import Transfer, Transferred, Way
from inspan.scheduler.pages import PagePool

Names = list[list[bytes]]  # for each pool
Taking = tuple[list[int], int]  # from a pool: cached pages, and how many fresh ones
Clock = Callable[[], float]
_MOST_PAGES = 512  # in a transfer
_RETRY_SECONDS = 60.0  # after memory or a disk was full


class Transfers:
    """Those that are yet to be sent, and what follows the end of each."""

    def __init__(self, page_bytes: tuple[int, ...]) -> None:
        self.page_bytes = page_bytes
        self.unsent: list[Transfer] = []
        self.moved: Counter[str] = Counter()  # bytes
        self.failed: Counter[str] = Counter()
        self._open: dict[int, tuple[Transfer, Callable[[Transferred], None]]] = {}
        self._count = 0

    def begin(self, transfer: Transfer, then: Callable[[Transferred], None]) -> None:
        transfer.number = self._count = self._count + 1
        self._open[transfer.number] = transfer, then
        self.unsent.append(transfer)

    def end(self, answer: Transferred) -> None:
        transfer, then = self._open.pop(answer.number)
        size = self.page_bytes[transfer.pool]
        self.moved[transfer.way] += size * (len(transfer.lower) - len(answer.failed))
        self.failed[transfer.way] += size * len(answer.failed)
        then(answer)


@dataclass(eq=False, slots=True)
class Fetch:
    """Pages on their way up. They are held until all are there, with those that already were."""

    held: list[list[int]] = field(default_factory=list)  # of each upper pool
    transfers: int = 0
    is_awaited: bool = True
    steps_before: int | None = None  # that were in flight when it was sent, and still are


class Tier:
    """A page gets its name only once every rank has its bytes."""

    FETCH: ClassVar[Way]
    BATCH_BYTES: ClassVar[int]
    FETCH_BATCHES: ClassVar[int] = 1  # in one transfer

    def __init__(
        self, upper: list[PagePool], sizes: tuple[int, ...], transfers: Transfers, clock: Clock
    ) -> None:
        self.pools = [PagePool(size) for size in sizes]
        self._upper = upper
        self._transfers = transfers
        self._clock = clock
        self._batches = [
            min(max(self.BATCH_BYTES // max(size, 1), 1), _MOST_PAGES)
            for size in transfers.page_bytes
        ]
        self._coming: dict[tuple[int, bytes], Fetch] = {}  # by pool and name
        self._sizes = sizes
        self._unusable: list[list[int]] = [[] for _ in sizes]
        self._retry_at = 0.0

    @property
    def held_bytes(self) -> int:
        pools = zip(self.pools, self._transfers.page_bytes, strict=True)
        return sum(pool.named * size for pool, size in pools)

    def underway(self, needs: Names) -> Fetch | None:
        """One that already brings any of these."""
        if not self._coming:
            return None
        keys = ((index, name) for index, names in enumerate(needs) for name in names)
        return next(filter(None, map(self._coming.get, keys)), None)

    def divide(self, needs: Names) -> list[Taking]:
        """For each upper pool: the pages that it has of these, and how many it lacks."""
        found = [
            [page for page in map(pool.find, names) if page is not None]
            for pool, names in zip(self._upper, needs, strict=True)
        ]
        return [(own, len(names) - len(own)) for own, names in zip(found, needs, strict=True)]

    def fetch(self, needs: Names) -> Fetch:
        """Each is in its upper pool or in this tier, and the upper pools have room."""
        fetch = Fetch()
        for index, (names, parts) in enumerate(zip(needs, self.divide(needs), strict=True)):
            upper, own = self._upper[index], self.pools[index]
            batch = self._batches[index] * self.FETCH_BATCHES
            missing = [name for name in names if upper.find(name) is None]
            fetch.held.append(upper.acquire(*parts))
            targets = fetch.held[-1][len(parts[0]) :]
            sources = own.acquire([p for p in map(own.find, missing) if p is not None], fresh=0)
            self._coming |= {(index, name): fetch for name in missing}
            for start in range(0, len(missing), batch):
                part = slice(start, start + batch)
                transfer = Transfer(
                    0, self.FETCH, index, targets[part], sources[part], missing[part]
                )
                self._transfers.begin(transfer, partial(self._after_fetching, fetch, transfer))
                fetch.transfers += 1
        return fetch

    def _after_fetching(self, fetch: Fetch, transfer: Transfer, answer: Transferred) -> None:
        upper, own, failed = self._upper[transfer.pool], self.pools[transfer.pool], {*answer.failed}
        for target, source, name in zip(
            transfer.upper, transfer.lower, transfer.names, strict=True
        ):
            del self._coming[transfer.pool, name]
            if source in failed:
                own.forget(source)
            else:
                upper.publish(target, name)
        own.release(transfer.lower)
        fetch.transfers -= 1
        if not fetch.transfers:
            fetch.is_awaited = False
            for pool, pages in zip(self._upper, fetch.held, strict=True):
                pool.release(pages)

    def _settle(self, index: int, pages: list[int], answer: Transferred) -> None:
        """Release those that were to be filled. If some had no room, stay as large as now."""
        pool, failed = self.pools[index], set(answer.failed)
        pool.release([page for page in reversed(pages) if page not in failed])
        if failed:
            pool.stop_growing()
            self._unusable[index] += failed
            self._retry_at = self._clock() + _RETRY_SECONDS

    def _grow_again(self) -> None:
        if self._retry_at and self._clock() >= self._retry_at:
            self._retry_at = 0.0
            for pool, size, pages in zip(self.pools, self._sizes, self._unusable, strict=True):
                pool.size = size
                pool.release(pages)
                pages.clear()
