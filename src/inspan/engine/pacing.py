"""Planning the next step as late as is safe, so that a request that arrives meanwhile is in it."""

import math
from collections import deque
from collections.abc import Callable

_LEAST_LEAD = 0.003  # seconds to wake up, plan and launch
_LEAD_SHARE = 0.2  # of a step, since its length is a guess
_MEMORY_SECONDS = 5.0
_ALIKE = 0.9


class Pacer:
    """A late plan leaves the device idle for a moment, so it waits only while requests trickle in.

    Each guess at a step's length is on the short side.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._in_flight: deque[int] = deque()  # each step's tokens
        self._began = 0.0  # when the oldest of them did
        self._recent: deque[tuple[int, float]] = deque(maxlen=4)  # tokens, and seconds
        self._least_token_seconds = math.inf
        self._last_arrival = -math.inf  # of those that found the device busy
        self._has_newcomer = False

    def arrive(self) -> None:
        self._has_newcomer = True
        if self._in_flight:
            self._last_arrival = self._clock()

    def begin(self, tokens: int) -> None:
        if not self._in_flight:
            self._began = self._clock()
        self._in_flight.append(tokens)
        self._has_newcomer = False

    def end(self, steps: int) -> None:
        now, tokens = self._clock(), [self._in_flight.popleft() for _ in range(steps)]
        if steps == 1:
            seconds = now - self._began
            self._recent.append((tokens[0], seconds))
            # It creeps up, or one result that came late, and so the next early, would last.
            self._least_token_seconds = min(self._least_token_seconds * 1.001, seconds / tokens[0])
        if steps:
            self._began = now

    def delay(self) -> float:
        """How many seconds the next plan can still wait."""
        now = self._clock()
        is_trickling = now - self._last_arrival < _MEMORY_SECONDS
        if len(self._in_flight) != 1 or self._has_newcomer or not (is_trickling and self._recent):
            return 0.0
        tokens = self._in_flight[0]
        smaller = [seconds for others, seconds in self._recent if _ALIKE * others <= tokens]
        length = max(min(smaller, default=0.0), tokens * self._least_token_seconds)
        return max(self._began + length - max(_LEAST_LEAD, _LEAD_SHARE * length) - now, 0.0)
