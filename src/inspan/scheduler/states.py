"""Cells of recurrent state: one for each running sequence, and the rest for snapshots."""

from collections import deque
from dataclasses import dataclass, field

from inspan.core.protocol.pools import Capacity
from inspan.core.protocol.step import Copy, Grant, StepPlan
from inspan.scheduler.policy import Policy, Prefix
from inspan.scheduler.sequence import Sequence

# A chat's next turn may lack the prompt's last few tokens, such as an opened <think>.
UNSETTLED_TOKENS = 8


@dataclass(slots=True)
class _Run:
    cell: int
    stops: deque[int]  # the positions ahead at which it takes a snapshot
    saving: deque[tuple[int, int]] = field(default_factory=deque)  # in flight: position and cell
    is_granted: bool = False


class StatePolicy(Policy):
    """State cannot be wound back, so a prefix is of use only up to a snapshot.

    A snapshot is named by the hash of the page that ends there. Workers make copies in the order
    in which they were asked for, so a cell that one reads may be given away at once.
    """

    def __init__(self, capacity: Capacity, index: int, copies: list[Copy], reuses: bool) -> None:
        super().__init__(capacity, index, copies, reuses)
        self._runs: dict[int, _Run] = {}  # by slot

    def resumable(self, sequence: Sequence, most: int) -> int:
        return next((n for n in range(most, 0, -1) if self._find(sequence, n) is not None), 0)

    def promised(self, sequence: Sequence, skipped: int, most: int, other: Sequence) -> int:
        run = self._runs[other.slot]
        for position in (*(at for at, _ in run.saving), *run.stops):
            end = position // self._page_size
            if skipped < end <= most and self._name(sequence, end) == self._name(other, end):
                return end
        return 0

    def claim(self, sequence: Sequence, skipped: int) -> int:
        return 1

    def start(self, sequence: Sequence, prefix: Prefix) -> None:
        snapshot = self._find(sequence, len(prefix.pages)) if prefix.pages else None
        if snapshot is not None:
            self.pool.touch(snapshot)
        stops = self._stops(sequence, prefix) if self._reuses else []
        self._runs[sequence.slot] = _Run(self._copy_of(snapshot), deque(stops))

    def limit(self, sequence: Sequence, count: int) -> int:
        stops = self._runs[sequence.slot].stops
        return min(count, stops[0] - sequence.planned) if stops else count

    def after_planning(self, sequence: Sequence, plan: StepPlan) -> None:
        run = self._runs[sequence.slot]
        if not run.is_granted:
            plan.grants.append(Grant(self._index, sequence.slot, 0, [run.cell]))
            run.is_granted = True
        if run.stops and run.stops[0] == sequence.planned:
            run.stops.popleft()
            if self.pool.available:
                run.saving.append((sequence.planned, self._copy_of(run.cell)))

    def after_computing(self, sequence: Sequence, new_pages: range) -> None:
        saving = self._runs[sequence.slot].saving
        if saving and saving[0][0] == sequence.computed:
            position, cell = saving.popleft()
            name = self._name(sequence, position // self._page_size)
            self.pool.publish(cell, name, is_written=False)  # its copy goes with the next plan
            self.pool.release([cell])

    def release(self, sequence: Sequence) -> None:
        run = self._runs.pop(sequence.slot)
        self.pool.release([run.cell, *(cell for _, cell in run.saving)])

    def _stops(self, sequence: Sequence, prefix: Prefix) -> list[int]:
        """Where later prompts are likely to branch off. Each ends a chunk and takes a cell."""
        size, skipped = self._page_size, len(prefix.pages)
        turn = (len(sequence.request.prompt) - UNSETTLED_TOKENS) // size
        step_pages = max(self._capacity.max_num_batched_tokens // size, 1)
        ends = {turn, turn - turn % step_pages}  # the second for a document's next question
        if prefix.shared > skipped + 1:  # one more is only what the turn before left unsettled
            ends.add(prefix.shared)
        # A stop costs a step, in whose time a GPU computes about half a graph of tokens again.
        nearest = skipped + self._capacity.graph_tokens // 2 // size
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
