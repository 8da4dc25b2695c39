"""A named limit on a wait."""

import time


class Deadline:
    def __init__(self, waiting_for: str, seconds: float) -> None:
        self.waiting_for = waiting_for
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    @property
    def remaining(self) -> float:
        return max(0.0, self._end - time.monotonic())

    @property
    def passed(self) -> bool:
        return self.remaining == 0.0

    def __str__(self) -> str:
        return f"waited {self.seconds:g} s for {self.waiting_for}"
