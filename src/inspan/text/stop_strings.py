"""Ending a text at a stop string, without ever letting out a part of one."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str, may_stop: bool = True) -> str:
        """The text that is now safe to send. After a match, that is the last of it."""
        text = self._held + piece
        if may_stop and (match := self._first_match(text)):
            end, start, self.matched = match
            self._held = ""
            return text[: end if self._keep_stop else start]
        safe = min(start_of_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, int, str] | None:
        """The one that ends first, so that the result does not depend on where tokens end."""
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(0, len(self._held) - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        return min(matches, default=None)


def start_of_partial_match(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
