"""Which LoRA adapter is in each of the devices' adapter slots."""

from dataclasses import dataclass

from inspan.core.protocol.step import AdapterLoad, StepPlan
from inspan.scheduler.sequence import Sequence


@dataclass(eq=False, slots=True)
class _Slot:
    index: int
    digest: bytes = b""
    users: int = 0
    is_loaded: bool = False


class AdapterSlots:
    """A sequence whose adapter finds no slot is passed by those that can run.

    So that it cannot starve, one slot then closes to all that have not yet arrived. Those that
    have may still join, or adapters that take turns would run one request at a time.
    """

    def __init__(self, count: int) -> None:
        self._slots = [_Slot(index) for index in range(count)]  # the last to gain a user is last
        self._resident: dict[bytes, _Slot] = {}
        self._closed: tuple[_Slot, int] | None = None  # and the last arrival that it takes
        self._is_wanted = False  # by a sequence that was passed in this round

    def begin_round(self) -> None:
        """Sequences are then offered to `has_room` in their turn."""
        if not self._is_wanted:
            self._closed = None
        self._is_wanted = False

    def has_room(self, sequence: Sequence, last_arrival: int) -> bool:
        if slot := self._resident.get(sequence.adapter_digest):
            closed, last = self._closed or (None, 0)
            return not (self._is_wanted and slot is closed and sequence.turn[1] > last)
        if not all(slot.users for slot in self._slots):
            return True
        self._is_wanted = True
        self._closed = self._closed or (self._slots[0], last_arrival)
        return False

    def acquire(self, sequence: Sequence) -> None:
        digest = sequence.adapter_digest
        if not (slot := self._resident.get(digest)):
            slot = next(slot for slot in self._slots if not slot.users)
            self._resident.pop(slot.digest, None)
            self._resident[digest], self._closed = slot, None
            slot.digest, slot.is_loaded = digest, False
        slot.users += 1
        self._slots.remove(slot)
        self._slots.append(slot)

    def begin(self, sequence: Sequence, plan: StepPlan) -> int:
        """The slot of its adapter, which `plan` loads if no earlier one has."""
        assert sequence.request.adapter
        slot = self._resident[sequence.adapter_digest]
        if not slot.is_loaded:
            plan.adapters.append(AdapterLoad(slot.index, sequence.request.adapter.path))
            slot.is_loaded = True
        return slot.index

    def release(self, sequence: Sequence) -> None:
        self._resident[sequence.adapter_digest].users -= 1
