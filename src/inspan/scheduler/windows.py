"""The pages of window layers, which a sequence gives back as its window slides past them."""

from dataclasses import dataclass

from inspan.core.messages import Capacity
from inspan.core.step import PageGrant, StepPlan
from inspan.scheduler.pages import PagePool
from inspan.scheduler.sequence import Sequence


@dataclass(slots=True)
class _Run:
    """A sequence's pages from index `first` on. The worker knows of those below `granted`."""

    first: int
    pages: list[int]
    granted: int

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class WindowPages:
    """Pages are named by the same hashes as full ones, and stay findable until they are reused."""

    def __init__(self, capacity: Capacity) -> None:
        self._pool = PagePool(capacity.window_pages)
        self._window = capacity.window
        self._span = capacity.window_span
        self._page_size = capacity.page_size
        self._runs: dict[int, _Run] = {}  # by slot

    @property
    def used(self) -> int:
        return self._pool.used

    def resumable(self, sequence: Sequence, most: int) -> int:
        """The most pages, up to `most`, that can be skipped: the window behind them is cached."""
        skipped = index = most
        while index > self._first_needed(skipped * self._page_size):
            index -= 1
            if self._find(sequence, index) is None:
                skipped = index
        return skipped

    def has_room(self, sequence: Sequence, skipped: int) -> bool:
        return self._pool.has_room(*self._claim(sequence, skipped))

    def start(self, sequence: Sequence, skipped: int) -> None:
        pages = self._pool.acquire(*self._claim(sequence, skipped))
        assert pages is not None
        first = self._first_needed(skipped * self._page_size)
        self._runs[sequence.slot] = _Run(first, pages, granted=first)

    def cover(self, sequence: Sequence, count: int) -> int:
        """Take pages for its next `count` tokens, and return for how many there were enough."""
        run = self._runs[sequence.slot]
        missing = -(-(sequence.planned + count) // self._page_size) - run.end
        if missing > 0:
            run.pages += self._pool.acquire([], min(missing, self._pool.available)) or []
        return min(count, run.end * self._page_size - sequence.planned)

    def grant(self, sequence: Sequence, plan: StepPlan) -> None:
        run = self._runs[sequence.slot]
        if run.granted < run.end:
            new_pages = run.pages[run.granted - run.first :]
            plan.window_grants.append(PageGrant(sequence.slot, run.granted, new_pages))
            run.granted = run.end

    def publish(self, sequence: Sequence, index: int, content_hash: bytes) -> None:
        run = self._runs[sequence.slot]
        self._pool.publish(run.pages[index - run.first], content_hash)

    def slide(self, sequence: Sequence) -> None:
        """Steps in flight start at `computed` or later, so they read nothing that this frees."""
        run = self._runs[sequence.slot]
        if passed := self._first_needed(sequence.computed) - run.first:
            self._pool.release(run.pages[:passed][::-1])  # so that the oldest is evicted first
            del run.pages[:passed]
            run.first += passed

    def release(self, sequence: Sequence) -> None:
        self._pool.release(self._runs.pop(sequence.slot).pages)

    def _claim(self, sequence: Sequence, skipped: int) -> tuple[list[int], int]:
        """Cached and fresh pages that make up a whole window, so that it can run on unaided."""
        behind = range(self._first_needed(skipped * self._page_size), skipped)
        cached = [page for i in behind if (page := self._find(sequence, i)) is not None]
        ahead = -(-len(sequence.tokens) // self._page_size) - skipped
        least = -(-sequence.least_chunk(skipped * self._page_size) // self._page_size)
        return cached, min(ahead, max(self._span - len(cached), least))

    def _first_needed(self, position: int) -> int:
        return max(position + 1 - self._window, 0) // self._page_size

    def _find(self, sequence: Sequence, index: int) -> int | None:
        return self._pool.find(sequence.page_hash(index, self._page_size))
