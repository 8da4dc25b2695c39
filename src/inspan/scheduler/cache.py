"""All the pools, under one rule: a sequence resumes only where each has what that place needs."""

import bisect
import time
from collections import deque
from collections.abc import Iterable
from functools import partial

from inspan.core.protocol.pools import Capacity, State, Window
from inspan.core.protocol.step import Copy, Grant, StepPlan
from inspan.core.protocol.tiers import Transfer
from inspan.scheduler.ledger import Ledger
from inspan.scheduler.pages import PagePool
from inspan.scheduler.policy import Has, Policy, Prefix
from inspan.scheduler.sequence import Sequence
from inspan.scheduler.states import StatePolicy
from inspan.scheduler.tiers.hierarchy import Hierarchy
from inspan.scheduler.tiers.tier import Clock, Names, Taking
from inspan.scheduler.windows import WindowPolicy

_POLICIES: dict[type, type[Policy]] = {Window: WindowPolicy, State: StatePolicy}
_MOST_FETCHES = 6  # then a sequence computes what it lacks, so that evictions cannot starve it


class Cache:
    def __init__(
        self, capacity: Capacity, reuses_pages: bool, clock: Clock = time.monotonic
    ) -> None:
        self._pages = PagePool(capacity.pages)
        self._page_size = capacity.page_size
        self._reuses_pages = reuses_pages
        self._copies: list[Copy] = []
        self._copying: deque[list[Copy]] = deque()  # by the steps in flight
        self._copied: list[Copy] = []  # with a transfer, since the last plan
        self._policies = [
            _POLICIES[type(pool.keeps)](capacity, index, self._copies, reuses_pages)
            for index, pool in enumerate(capacity.pools)
            if index
        ]
        self._pools = [self._pages, *(policy.pool for policy in self._policies)]
        self._resumes_anywhere = not any(pool.keeps.in_place for pool in capacity.pools)
        self._on_device: list[Has] = [pool.has for pool in self._pools]
        self._least_gain = capacity.free_pages
        self.tiers = Hierarchy(self._pools, capacity, clock) if capacity.tiers else None

    @property
    def used(self) -> tuple[int, ...]:
        return tuple(pool.used for pool in self._pools)

    def inherit(self, ledgers: list[Ledger], distrusts_from: int) -> None:
        for pool, ledger in zip(self._pools, ledgers, strict=False):
            pool.inherit(ledger)
        if self.tiers:
            self.tiers.open(ledgers[len(self._pools) :], distrusts_from)

    def find(self, sequence: Sequence) -> Prefix:
        size = self._page_size
        pages: list[int] = []
        for index in range(sequence.reusable // size if self._reuses_pages else 0):
            page = self._pages.find(sequence.page_hash(index, size))
            if page is None:
                break
            pages.append(page)
        return Prefix(pages[: self._resumable(sequence, len(pages), self._on_device)], len(pages))

    def fetches(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Whether it is to wait for a longer prefix from a lower tier."""
        if self.tiers and sequence.fetches < _MOST_FETCHES:
            length = -(-len(sequence.tokens) // self._page_size)
            sequence.fetch = self.tiers.fetch(partial(self._needs, sequence, prefix), length)
            sequence.fetches += sequence.fetch is not None
            return sequence.fetch is not None
        return False

    def awaited(
        self, sequence: Sequence, prefix: Prefix, others: Iterable[Sequence]
    ) -> tuple[Sequence, int] | None:
        """A prompt that is making its prefix longer, as when `n` is above one, and up to where."""
        for other in others if self._reuses_pages else ():
            if (position := self._promised(sequence, prefix, other)) > other.computed:
                return other, position
        return None

    def has_room(self, claims: list[int]) -> bool:
        if self.tiers and self.tiers.is_clearing:
            return False
        return all(pool.available >= n for pool, n in zip(self._pools, claims, strict=False))

    def admit(self, sequence: Sequence, prefix: Prefix, slot: int, idle_tokens: int) -> bool:
        """Start it in `slot`, after its prefix, or note its claims if a pool has no room.

        The next step would leave `idle_tokens` unused if it held up the queue.
        """
        skipped = len(prefix.pages)
        # Room for all known tokens, or a long prompt could be begun and preempted for ever.
        fresh = -(-len(sequence.tokens) // self._page_size) - skipped
        claims = [self._pages.claim(prefix.pages, fresh)]
        claims += (policy.claim(sequence, skipped) for policy in self._policies)
        sequence.claims = [] if self.has_room(claims) else claims
        if sequence.claims:
            return False
        if self.tiers:
            others = zip(self._policies, claims[1:], strict=True)
            soon: list[Taking] = [
                ([], claim + policy.soon_after(fresh)) for policy, claim in others
            ]
            is_pressed = fresh * self._page_size <= idle_tokens
            if self.tiers.clears_way([(prefix.pages, fresh), *soon], is_pressed):
                return False
        sequence.fetch, sequence.fetches = None, 0
        sequence.slot, sequence.pages = slot, self._pages.acquire(prefix.pages, fresh)
        sequence.computed = sequence.planned = skipped * self._page_size
        for policy in self._policies:
            policy.start(sequence, prefix)
        return True

    def extend(self, running: Iterable[Sequence]) -> bool:
        """Give each the pages that it needs to go on at all. False if a pool runs out."""
        for sequence in running:
            if sequence.planned >= sequence.final_length - 1:
                continue
            if sequence.planned >= len(sequence.pages) * self._page_size:
                if not self._pages.available:
                    return False
                sequence.pages += self._pages.acquire([], fresh=1)
            for policy in self._policies:
                if not policy.extend(sequence):
                    return False
        return True

    def chunk(self, sequence: Sequence, most: int) -> int:
        """How many of its next `most` tokens one step can compute, which may be none."""
        missing = -(-(sequence.planned + most) // self._page_size) - len(sequence.pages)
        if missing > 0:  # for drafts
            sequence.pages += self._pages.acquire([], min(missing, self._pages.available))
            most = min(most, len(sequence.pages) * self._page_size - sequence.planned)
        for policy in self._policies:
            most = policy.limit(sequence, most)
        return sequence.last_cut(sequence.planned + most) - sequence.planned

    def take_copies(self) -> list[Copy]:
        copies, self._copies[:] = self._copies[:], []
        self._copying.append(self._copied + copies)
        self._copied.clear()
        return copies

    def take_transfers(self) -> list[Transfer]:
        """The first has the copies that were asked for before, as it may move one's cell."""
        transfers = self.tiers.take_transfers(len(self._copying)) if self.tiers else []
        if transfers and self._copies:
            transfers[0].copies, self._copies[:] = self._copies[:], []
            self._copied += transfers[0].copies
        return transfers

    def after_copying(self) -> None:
        """The oldest step has ended. This comes before its rows, which may name a page anew."""
        for copy in self._copying.popleft():
            self._pools[copy.pool].vouch(copy.target)
        if self.tiers:
            self.tiers.note_step()

    def after_planning(self, sequence: Sequence, plan: StepPlan) -> None:
        if (granted := sequence.granted) < len(sequence.pages):
            plan.grants.append(Grant(0, sequence.slot, granted, sequence.pages[granted:]))
            sequence.granted = len(sequence.pages)
        for policy in self._policies:
            policy.after_planning(sequence, plan)

    def after_computing(self, sequence: Sequence, step_start: int) -> None:
        """Offer what a step that ended well has completed to later requests."""
        size = self._page_size
        first, end = step_start // size, sequence.computed // size
        if first == end and not self._policies:  # as for most rows that decode
            return
        new_pages = range(first, end * self._reuses_pages)
        for index in new_pages:
            self._pages.publish(sequence.pages[index], sequence.page_hash(index, size))
        for policy in self._policies:
            policy.after_computing(sequence, new_pages)

    def release(self, sequence: Sequence) -> None:
        self._pages.release(sequence.pages)
        for policy in self._policies:
            policy.release(sequence)

    def _resumable(self, sequence: Sequence, most: int, finders: list[Has]) -> int:
        size, skipped, before = self._page_size, most, None
        while skipped != before:  # where one pool falls back to, another may have nothing
            before, skipped = skipped, sequence.last_cut(skipped * size) // size
            for policy, has in zip(self._policies, finders[1:], strict=True):
                skipped = policy.resumable(sequence, skipped, has)
        return skipped

    def _needs(self, sequence: Sequence, prefix: Prefix, finders: list[Has], most: int) -> Names:
        """For a longer prefix, with at most so many more full pages. Nothing if there is none."""
        size, shared = self._page_size, prefix.shared
        end = min(sequence.reusable // size, shared + most)
        while shared < end and finders[0](sequence.page_hash(shared, size)):
            shared += 1
        least = len(prefix.pages) + self._least_gain
        if shared <= least or (skipped := self._resumable(sequence, shared, finders)) <= least:
            return []
        names = [sequence.page_hash(index, size) for index in range(skipped)]
        return [names, *(policy.needs(sequence, skipped) for policy in self._policies)]

    def _promised(self, sequence: Sequence, prefix: Prefix, other: Sequence) -> int:
        """The position at which `other` will have more for it, or 0."""
        size, skipped = self._page_size, len(prefix.pages)
        if sequence.lacks_scores and other.work is sequence.work:
            return len(other.request.prompt)
        most = sequence.reusable // size
        for policy in self._policies:
            if pages := policy.promised(sequence, skipped, most, other):
                return pages * size

        def differs(index: int) -> bool:
            return other.page_hash(index, size) != sequence.page_hash(index, size)

        first = skipped if self._resumes_anywhere else prefix.shared
        end = min(most, len(other.request.prompt) // size)
        if first >= end or other.computed >= (first + 1) * size or differs(first):
            return 0
        return bisect.bisect(range(end), False, lo=first, key=differs) * size
