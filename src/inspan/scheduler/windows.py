"""The pages of window layers, which a sequence gives back as its window slides past them."""

from dataclasses import dataclass

from inspan.core.protocol.pools import Capacity, Window
from inspan.core.protocol.step import Copy, Grant, StepPlan
from inspan.scheduler.policy import Has, Policy, Prefix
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


class WindowPolicy(Policy):
    """Pages stay findable until they are reused."""

    def __init__(self, capacity: Capacity, index: int, copies: list[Copy], reuses: bool) -> None:
        super().__init__(capacity, index, copies, reuses)
        window = capacity.pools[index].keeps
        assert isinstance(window, Window)
        self._window = window
        self._runs: dict[int, _Run] = {}  # by slot

    def resumable(self, sequence: Sequence, most: int, has: Has) -> int:
        skipped = index = most
        while index > self._first_needed(skipped * self._page_size):
            index -= 1
            if not has(sequence.page_hash(index, self._page_size)):
                skipped = index
        return skipped

    def needs(self, sequence: Sequence, skipped: int) -> list[bytes]:
        behind = range(self._first_needed(skipped * self._page_size), skipped)
        return [sequence.page_hash(index, self._page_size) for index in behind]

    def claim(self, sequence: Sequence, skipped: int) -> int:
        return self.pool.claim(*self._whole_window(sequence, skipped))

    def soon_after(self, fresh: int) -> int:
        return min(fresh, 2 * self._capacity.max_num_batched_tokens // self._page_size)

    def start(self, sequence: Sequence, prefix: Prefix) -> None:
        pages = self.pool.acquire(*self._whole_window(sequence, len(prefix.pages)))
        first = self._first_needed(sequence.planned)
        self._runs[sequence.slot] = _Run(first, pages, granted=first)

    def extend(self, sequence: Sequence) -> bool:
        least = sequence.least_chunk(sequence.planned)
        return self.limit(sequence, least) == least

    def limit(self, sequence: Sequence, count: int) -> int:
        run = self._runs[sequence.slot]
        missing = -(-(sequence.planned + count) // self._page_size) - run.end
        if missing > 0:
            run.pages += self.pool.acquire([], min(missing, self.pool.available))
        return min(count, run.end * self._page_size - sequence.planned)

    def after_planning(self, sequence: Sequence, plan: StepPlan) -> None:
        run = self._runs[sequence.slot]
        if run.granted < run.end:
            new_pages = run.pages[run.granted - run.first :]
            plan.grants.append(Grant(self._index, sequence.slot, run.granted, new_pages))
            run.granted = run.end

    def after_computing(self, sequence: Sequence, new_pages: range) -> None:
        """Steps in flight start at `computed` or later, so they read nothing that this frees."""
        run = self._runs[sequence.slot]
        for index in new_pages:
            name = sequence.page_hash(index, self._page_size)
            self.pool.publish(run.pages[index - run.first], name)
        if passed := self._first_needed(sequence.computed) - run.first:
            self.pool.release(run.pages[:passed][::-1])  # so that the oldest is evicted first
            del run.pages[:passed]
            run.first += passed

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self._runs.pop(sequence.slot).pages)

    def _whole_window(self, sequence: Sequence, skipped: int) -> tuple[list[int], int]:
        """Cached and fresh pages with which it can run on unaided."""
        size = self._page_size
        behind = range(self._first_needed(skipped * size), skipped)
        cached = [page for i in behind if (page := self._find(sequence, i)) is not None]
        ahead = -(-len(sequence.tokens) // size) - skipped
        least = -(-sequence.least_chunk(skipped * size) // size)
        return cached, min(ahead, max(self._window.span(size) - len(cached), least))

    def _first_needed(self, position: int) -> int:
        return max(position + 1 - self._window.tokens, 0) // self._page_size

    def _find(self, sequence: Sequence, index: int) -> int | None:
        return self.pool.find(sequence.page_hash(index, self._page_size))
