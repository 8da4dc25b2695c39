"""Cells of recurrent state: one for each running sequence, and the rest for snapshots."""

from collections import deque
from dataclasses import dataclass, field

from inspan.core.protocol.pools import Capacity
from inspan.core.protocol.step import Copy, Grant, StepPlan
from inspan.scheduler.policy import Has, Policy, Prefix
from inspan.scheduler.sequence import Sequence

# A chat's next turn may lack the prompt's last few tokens, such as an opened <think>.
UNSETTLED_TOKENS = 8
_USUAL_STOPS = 2
LEAST_STRIDE = 32  # tokens between the snapshots of a reply
_MOST_OVERDUE = 32  # tokens, after which drafts stop short of a page's end


@dataclass(slots=True)
class _Run:
    cell: int
    stops: deque[int]  # the positions ahead at which it takes a snapshot
    due: int  # the position from which its reply gets another
    saving: deque[tuple[int, int]] = field(default_factory=deque)  # in flight: position and cell
    is_granted: bool = False
    rows: int = 0  # in flight
    start: int = 0  # of its newest row, once that is known
    count: int = 0  # and that row's tokens
    of_reply: deque[int] = field(default_factory=deque)  # the newest's cell, and any being taken


class StatePolicy(Policy):
    """State cannot be wound back, so a prefix is of use only up to a snapshot.

    A snapshot is named by the hash of the page that ends there. Workers make copies in the order
    in which they were asked for, so a cell that one reads may be given away at once.

    A reply may end anywhere, so it has one snapshot that follows it, and that it holds.
    """

    def __init__(self, capacity: Capacity, index: int, copies: list[Copy], reuses: bool) -> None:
        super().__init__(capacity, index, copies, reuses)
        self._runs: dict[int, _Run] = {}  # by slot
        self._free_tokens = capacity.free_pages * capacity.page_size
        # Replies leave over half of the cells that no slot needs to the snapshots of prompts.
        self._reply_room = (self.pool.size - capacity.max_num_seqs - 1) // 2 * reuses

    def resumable(self, sequence: Sequence, most: int, has: Has) -> int:
        return next((n for n in range(most, 0, -1) if has(self._name(sequence, n))), 0)

    def needs(self, sequence: Sequence, skipped: int) -> list[bytes]:
        return [self._name(sequence, skipped)]

    def promised(self, sequence: Sequence, skipped: int, most: int, other: Sequence) -> int:
        run = self._runs[other.slot]
        for position in (*(at for at, _ in run.saving), *run.stops):
            end = position // self._page_size
            if skipped < end <= most and self._name(sequence, end) == self._name(other, end):
                return end
        return 0

    def claim(self, sequence: Sequence, skipped: int) -> int:
        return 1

    def soon_after(self, fresh: int) -> int:
        return min(fresh, _USUAL_STOPS)

    def start(self, sequence: Sequence, prefix: Prefix) -> None:
        snapshot = self._find(sequence, len(prefix.pages)) if prefix.pages else None
        if snapshot is not None:
            self.pool.touch(snapshot)
        stops = self._stops(sequence, prefix) if self._reuses else []
        due = len(sequence.tokens) + self._free_tokens
        self._runs[sequence.slot] = _Run(self._copy_of(snapshot), deque(stops), due)

    def limit(self, sequence: Sequence, count: int) -> int:
        run = self._runs[sequence.slot]
        if run.stops:
            return min(count, run.stops[0] - sequence.planned)
        # Not `planned`: a row's width must not depend on whether the last step has ended.
        reached = run.start + run.count
        if reached >= run.due + _MOST_OVERDUE:
            return min(count, -(reached + 1) % self._page_size or count)
        return count

    def after_planning(self, sequence: Sequence, plan: StepPlan) -> None:
        run = self._runs[sequence.slot]
        if not run.is_granted:
            plan.grants.append(Grant(self._index, sequence.slot, 0, [run.cell]))
            run.is_granted = True
        if run.stops and run.stops[0] == sequence.planned:
            run.stops.popleft()
            if self.pool.available:
                run.saving.append((sequence.planned, self._copy_of(run.cell)))
        run.rows, run.count = run.rows + 1, plan.counts[-1]
        if run.rows == 1:
            self._follow_reply(sequence, run)

    def after_computing(self, sequence: Sequence, new_pages: range) -> None:
        run = self._runs[sequence.slot]
        if run.saving and run.saving[0][0] <= sequence.computed:
            position, cell = run.saving.popleft()
            name = self._name(sequence, position // self._page_size)
            self.pool.publish(cell, name, is_written=False)  # its copy goes with the next plan
            if cell not in run.of_reply:
                self.pool.release([cell])
            elif len(run.of_reply) > 1:
                self.pool.forget(older := run.of_reply.popleft())
                self.pool.release([older])
        run.rows -= 1
        if run.rows == 1:
            self._follow_reply(sequence, run)

    def release(self, sequence: Sequence) -> None:
        run = self._runs.pop(sequence.slot)
        self.pool.release([*{run.cell, *(cell for _, cell in run.saving), *run.of_reply}])
        self._reply_room += bool(run.of_reply)

    def _follow_reply(self, sequence: Sequence, run: _Run) -> None:
        """Only a lone row in flight has a known start. Its drafts do not change the state yet."""
        run.start, position = sequence.computed, sequence.computed + 1
        if position > run.due and position % self._page_size == 0:
            run.due = position - 1 + max(self._free_tokens, LEAST_STRIDE)
            if self.pool.available and (run.of_reply or self._reply_room > 0):
                self._reply_room -= not run.of_reply
                run.of_reply.append(cell := self._copy_of(run.cell))
                run.saving.append((position, cell))

    def _stops(self, sequence: Sequence, prefix: Prefix) -> list[int]:
        """Where later prompts are likely to branch off. Each ends a chunk and takes a cell."""
        size, skipped = self._page_size, len(prefix.pages)
        turn = (len(sequence.request.prompt) - UNSETTLED_TOKENS) // size
        step_pages = max(self._capacity.max_num_batched_tokens // size, 1)
        ends = {turn, turn - turn % step_pages}  # the second for a document's next question
        if prefix.shared > skipped + 1:  # one more is only what the turn before left unsettled
            ends.add(prefix.shared)
        # A stop costs a step now, and the next turn's step has as many pages to spare.
        nearest = skipped + 2 * self._capacity.free_pages
        positions = (end * size for end in sorted(ends) if end > nearest)
        return [position for position in positions if sequence.last_cut(position) == position]

    def _copy_of(self, source: int | None) -> int:
        (cell,) = self.pool.acquire([], fresh=1)
        if cell != source:  # in a full pool, a sequence takes over its snapshot's cell
            self._copies.append(Copy(self._index, source, cell))
        return cell

    def _name(self, sequence: Sequence, pages: int) -> bytes:
        return sequence.page_hash(pages - 1, self._page_size)

    def _find(self, sequence: Sequence, pages: int) -> int | None:
        return self.pool.find(self._name(sequence, pages))
