"""How long a step may take, from the steps that have been measured."""

import math
import operator
import time
from collections import deque
from collections.abc import Callable

from inspan.core.protocol.step import StepPlan

_MARGIN = 10
_FADING = 0.99  # so that one slow step is forgotten within some hundreds
_Size = tuple[int, int, int]  # logarithms of its tokens, of their contexts, and of their product


class StepTimes:
    """A step that is n times another in every measure takes at most n times as long.

    Images, scored prompts and new adapters cost what no measure shows, so they have no bound.
    Nor has any step unless the model `is_steady`, as one with a cache of experts is not.
    """

    def __init__(self, is_steady: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._is_steady = is_steady
        self._clock = clock
        self._in_flight: deque[_Size | None] = deque()
        self._since = 0.0  # the oldest has had the device
        self._longest: dict[_Size, float] = {}

    def begin(self, plan: StepPlan) -> None:
        if not self._in_flight:
            self._since = self._clock()
        tokens, contexts = sum(plan.counts), sum(plan.starts)
        pairs = sum(map(operator.mul, plan.counts, plan.starts)) + tokens * max(plan.counts)
        size = tokens.bit_length(), contexts.bit_length(), pairs.bit_length()
        is_bounded = self._is_steady and not (plan.images or plan.scored_rows or plan.adapters)
        self._in_flight.append(size if is_bounded else None)

    def end(self, steps: int) -> None:
        """Those that are heard of together are each given the whole time."""
        now = self._clock()
        for _ in range(steps):
            if size := self._in_flight.popleft():
                self._longest[size] = max(now - self._since, _FADING * self._longest.get(size, 0))
        self._since = now

    def allowed(self) -> float:
        """For the oldest step in flight, or 0 without one. Infinite if nothing bounds it."""
        if not self._in_flight:
            return 0.0
        size = self._in_flight[0]
        bounds = (
            seconds * 2.0 ** max(0, *map(operator.sub, size, measured))
            for measured, seconds in self._longest.items()
            if size
        )
        return _MARGIN * min(bounds, default=math.inf)
