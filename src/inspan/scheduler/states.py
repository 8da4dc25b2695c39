"""Cells of recurrent state: one for each running sequence, and the rest for snapshots."""

from collections import deque
from dataclasses import dataclass, field

from inspan.core.messages import Capacity
from inspan.core.step import StateGrant, StepPlan
from inspan.scheduler.pages import PagePool
from inspan.scheduler.sequence import Sequence

# A chat's next turn may lack the prompt's last few tokens, such as an opened <think>.
UNSETTLED_TOKENS = 8


@dataclass(slots=True)
class _Run:
    cell: int
    stops: deque[int]  # the positions ahead at which it takes a snapshot
    saving: deque[tuple[int, int]] = field(default_factory=deque)  # in flight: position and cell


class StateCells:
    """State cannot be wound back, so a prefix is of use only up to a snapshot.

    A snapshot is named by the hash of the page that ends there. Workers copy cells in the order
    of the plans, so one that a planned step reads may be given away at once.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._pool = PagePool(capacity.states)
        self._page_size = capacity.page_size
        self._step_pages = max(capacity.max_num_batched_tokens // capacity.page_size, 1)
        self._runs: dict[int, _Run] = {}  # by slot

    @property
    def used(self) -> int:
        return self._pool.used

    @property
    def has_room(self) -> bool:
        return self._pool.available > 0

    def resumable(self, sequence: Sequence, most: int) -> int:
        """The most pages, up to `most`, that can be skipped: a snapshot follows them."""
        return next((n for n in range(most, 0, -1) if self._find(sequence, n) is not None), 0)

    def is_coming(self, sequence: Sequence, skipped: int, most: int, other: Sequence) -> bool:
        """Whether `other` is about to take a snapshot that lets it skip more, up to `most`."""
        run, size = self._runs[other.slot], self._page_size
        ends = (position // size for position in (*run.stops, *(at for at, _ in run.saving)))
        return any(
            skipped < end <= most and self._name(sequence, end) == self._name(other, end)
            for end in ends
        )

    def start(self, sequence: Sequence, skipped: int, stops: list[int], plan: StepPlan) -> None:
        snapshot = self._find(sequence, skipped) if skipped else None
        if snapshot is not None:
            self._pool.touch(snapshot)
        cell = self._take()
        self._runs[sequence.slot] = _Run(cell, deque(stops))
        plan.state_grants.append(StateGrant(sequence.slot, cell, snapshot))

    def stops(self, sequence: Sequence, skipped: int, shared: int) -> list[int]:
        """Where later prompts are likely to branch off. `shared` pages are an earlier prompt's.

        Each ends a chunk and takes a cell, so they are few.
        """
        turn = (len(sequence.request.prompt) - UNSETTLED_TOKENS) // self._page_size
        ends = {turn, turn - turn % self._step_pages}  # the second for a document's next question
        if shared > skipped + 1:  # one more is only what the turn before left unsettled
            ends.add(shared)
        positions = (end * self._page_size for end in sorted(ends) if end > skipped)
        return [position for position in positions if sequence.last_cut(position) == position]

    def limit(self, sequence: Sequence, count: int) -> int:
        stops = self._runs[sequence.slot].stops
        return min(count, stops[0] - sequence.planned) if stops else count

    def save(self, sequence: Sequence, plan: StepPlan) -> None:
        """Take a snapshot after its newest row, if that ends at a stop and a cell is to be had."""
        run = self._runs[sequence.slot]
        if run.stops and run.stops[0] == sequence.planned:
            run.stops.popleft()
            if self.has_room:
                run.saving.append((sequence.planned, cell := self._take()))
                plan.snapshots.append((run.cell, cell))

    def publish(self, sequence: Sequence) -> None:
        saving = self._runs[sequence.slot].saving
        if saving and saving[0][0] == sequence.computed:
            position, cell = saving.popleft()
            self._pool.publish(cell, self._name(sequence, position // self._page_size))
            self._pool.release([cell])

    def release(self, sequence: Sequence) -> None:
        run = self._runs.pop(sequence.slot)
        self._pool.release([run.cell, *(cell for _, cell in run.saving)])

    def _take(self) -> int:
        cells = self._pool.acquire([], fresh=1)
        assert cells
        return cells[0]

    def _name(self, sequence: Sequence, pages: int) -> bytes:
        return sequence.page_hash(pages - 1, self._page_size)

    def _find(self, sequence: Sequence, pages: int) -> int | None:
        return self._pool.find(self._name(sequence, pages))
