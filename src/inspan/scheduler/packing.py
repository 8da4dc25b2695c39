"""An encoder's scheduler. Nothing is cached, so a request is whole in one step, and then ends."""

import bisect
import itertools
from collections import deque

from inspan.core.protocol.messages import Occupancy
from inspan.core.protocol.pools import Capacity
from inspan.core.protocol.request import Output, Request, Texts
from inspan.core.protocol.step import NAN_TOKEN, Admission, StepPlan, StepResult
from inspan.scheduler.scheduler import NAN_FAULT, Scheduler

_Turn = tuple[int, bool, int, int]  # the priority, whether it is large, the arrival, and the id
_SMALL_TOKENS = 512
_MOST_PASSES = 8  # steps in a row that the oldest request may be left out of


class PackingScheduler(Scheduler):
    """Requests run by priority, and then by arrival, except that small ones pass large ones.

    So a query does not wait behind a whole library of documents, whose packs are all full.
    """

    def __init__(self, capacity: Capacity, *for_caches: object) -> None:
        super().__init__(capacity)
        self._room = capacity.max_num_batched_tokens
        self._order = itertools.count()
        self._queue: list[_Turn] = []
        self._queued: dict[int, tuple[_Turn, Request]] = {}  # by arrival
        self._steps: deque[list[int]] = deque()
        self._computing: set[int] = set()  # and not aborted
        self._passes = 0

    @property
    def steps_in_flight(self) -> int:
        return len(self._steps)

    @property
    def requests_in_flight(self) -> list[int]:
        return sorted(itertools.chain(*self._steps))

    @property
    def occupancy(self) -> Occupancy:
        return Occupancy(len(self._computing), len(self._queued), 0, (0,))

    def add(self, request: Request) -> None:
        turn = request.priority, len(request.prompt) > _SMALL_TOKENS, next(self._order), request.id
        self._queued[request.id] = turn, request
        bisect.insort(self._queue, turn)

    def abort(self, request_id: int) -> None:
        self._computing.discard(request_id)
        if request_id in self._queued:
            self._take(request_id)

    def plan(self) -> StepPlan | None:
        """A step takes at least one request, even if a restart has made steps smaller than it."""
        if not self._queue:
            return None
        oldest = next(iter(self._queued.values()))[1]
        is_due = self._passes >= _MOST_PASSES and oldest.priority == self._queue[0][0]
        taken = [self._take(oldest.id if is_due else self._queue[0][-1])]
        room = self._room - len(taken[0].prompt)
        while self._queue and len(self._queued[self._queue[0][-1]][1].prompt) <= room:
            taken.append(self._take(self._queue[0][-1]))
            room -= len(taken[-1].prompt)
        self._passes = self._passes + 1 if oldest.id in self._queued else 0
        self.just_started = [request.id for request in taken]
        self._steps.append(self.just_started)
        self._computing.update(self.just_started)
        return StepPlan(
            slots=[0] * len(taken),
            starts=[0] * len(taken),
            counts=[len(request.prompt) for request in taken],
            admissions=[Admission(0, one.prompt, len(one.prompt), one.sampling) for one in taken],
            texts=[request.texts or Texts([len(request.prompt)], [0]) for request in taken],
        )

    def complete(self, result: StepResult) -> list[Output]:
        outputs = []
        rows = zip(self._steps.popleft(), result.tokens, result.vectors, strict=True)
        for request_id, tokens, vectors in rows:
            if request_id not in self._computing:
                continue
            self._computing.remove(request_id)
            if tokens == [NAN_TOKEN]:
                outputs.append(Output(request_id, [], fault=NAN_FAULT))
            else:
                outputs.append(Output(request_id, tokens, finish_reason="length", vectors=vectors))
        return outputs

    def _take(self, request_id: int) -> Request:
        turn, request = self._queued.pop(request_id)
        del self._queue[bisect.bisect_left(self._queue, turn)]
        return request
