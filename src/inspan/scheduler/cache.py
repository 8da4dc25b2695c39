"""All the pools, under one rule: a sequence resumes only where each has what that place needs."""

from collections.abc import Collection
from typing import NamedTuple

from inspan.core.messages import Capacity
from inspan.core.step import StepPlan
from inspan.scheduler.pages import PagePool
from inspan.scheduler.sequence import Sequence
from inspan.scheduler.states import StateCells
from inspan.scheduler.windows import WindowPages


class Prefix(NamedTuple):
    pages: list[int]  # those that a sequence can skip
    shared: int  # how many it could, if full pages were all that it needed


class Cache:
    def __init__(self, capacity: Capacity, reuses_pages: bool) -> None:
        self.pages = PagePool(capacity.pages)
        self.windows = WindowPages(capacity) if capacity.window else None
        self.states = StateCells(capacity) if capacity.states else None
        self._page_size = capacity.page_size
        self._reuses_pages = reuses_pages

    def find(self, sequence: Sequence) -> Prefix:
        size = self._page_size
        pages: list[int] = []
        for index in range(self._reusable_pages(sequence)):
            page = self.pages.find(sequence.page_hash(index, size))
            if page is None:
                break
            pages.append(page)
        skipped, before = len(pages), None
        while skipped != before:  # where one pool falls back to, another may have nothing
            before, skipped = skipped, sequence.last_cut(skipped * size) // size
            if self.windows:
                skipped = self.windows.resumable(sequence, skipped)
            if self.states:
                skipped = self.states.resumable(sequence, skipped)
        return Prefix(pages[:skipped], len(pages))

    def is_growing(self, sequence: Sequence, prefix: Prefix, others: list[Sequence]) -> bool:
        """Whether another prompt is about to make its prefix longer, as when `n` is above one."""
        size, skipped, most = self._page_size, len(prefix.pages), self._reusable_pages(sequence)
        states = self.states
        if states and any(states.is_coming(sequence, skipped, most, other) for other in others):
            return True
        index = prefix.shared if states else skipped
        return index < most and any(
            other.computed < (index + 1) * size <= len(other.request.prompt)
            and other.page_hash(index, size) == sequence.page_hash(index, size)
            for other in others
        )

    def admit(self, sequence: Sequence, prefix: Prefix, slot: int, plan: StepPlan) -> bool:
        """Start it in `slot`, after its prefix. Nothing changes if a pool has no room."""
        windows, states, skipped = self.windows, self.states, len(prefix.pages)
        if (windows and not windows.has_room(sequence, skipped)) or (
            states and not states.has_room
        ):
            return False
        # Room for all known tokens, or a long prompt could be begun and preempted for ever.
        needed = -(-len(sequence.tokens) // self._page_size)
        pages = self.pages.acquire(prefix.pages, fresh=needed - skipped)
        if pages is None:
            return False
        sequence.slot, sequence.pages = slot, pages
        sequence.computed = sequence.planned = skipped * self._page_size
        if windows:
            windows.start(sequence, skipped)
        if states:
            stops = states.stops(sequence, skipped, prefix.shared) if self._reuses_pages else []
            states.start(sequence, skipped, stops, plan)
        return True

    def extend(self, running: Collection[Sequence]) -> bool:
        """Give each the pages that it needs to go on at all. False if a pool runs out."""
        for sequence in running:
            planned = sequence.planned
            if planned == len(sequence.pages) * self._page_size < sequence.final_length - 1:
                page = self.pages.acquire([], fresh=1)
                if page is None:
                    return False
                sequence.pages += page
        windows = self.windows
        return not windows or all(
            windows.cover(s, least := s.least_chunk(s.planned)) == least
            for s in running
            if s.planned < s.final_length - 1
        )

    def chunk(self, sequence: Sequence, most: int) -> int:
        """How many of its next `most` known tokens one step can compute, which may be none."""
        if self.states:
            most = self.states.limit(sequence, most)
        if self.windows:
            most = self.windows.cover(sequence, most)
        return sequence.last_cut(sequence.planned + most) - sequence.planned

    def publish(self, sequence: Sequence, step_start: int) -> None:
        """Offer what a step that ended well has completed to later requests."""
        if not self._reuses_pages:
            return
        for index in range(step_start // self._page_size, sequence.computed // self._page_size):
            content_hash = sequence.page_hash(index, self._page_size)
            self.pages.publish(sequence.pages[index], content_hash)
            if self.windows:
                self.windows.publish(sequence, index, content_hash)
        if self.states:
            self.states.publish(sequence)

    def release(self, sequence: Sequence) -> None:
        self.pages.release(sequence.pages)
        if self.windows:
            self.windows.release(sequence)
        if self.states:
            self.states.release(sequence)

    def _reusable_pages(self, sequence: Sequence) -> int:
        return sequence.reusable // self._page_size if self._reuses_pages else 0
