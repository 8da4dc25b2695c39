"""Ending a text at a stop string, without ever letting out a part of one."""

import bisect
import operator
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary


class _State(NamedTuple):
    """The text ends with the first `depth` characters of each of `stops[first:last]`."""

    first: int
    last: int
    depth: int
    fallback: int  # the state for the next longest such ending, or -1
    match: str  # the longest stop that the text ends with


class _Automaton:
    """Aho and Corasick's, built only as far as texts lead into it."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stops)
        self._moves: dict[tuple[int, str], int] = {}
        self.states = [_State(0, len(stops), 0, -1, "")]

    def move(self, state: int, character: str) -> int:
        untried = []
        while state >= 0 and (state, character) not in self._moves:
            untried.append(state)
            state = self.states[state].fallback
        target = self._moves.get((state, character), 0)
        for state in reversed(untried):
            target = self._moves[state, character] = self._extend(state, character, target)
        return target

    def _extend(self, state: int, character: str, fallback: int) -> int:
        first, last, depth, _, _ = self.states[state]
        stops, key = self._stops, operator.itemgetter(slice(depth, depth + 1))
        first = bisect.bisect_left(stops, character, first, last, key=key)
        last = bisect.bisect_right(stops, character, first, last, key=key)
        if first == last:
            return fallback
        match = stops[first] if len(stops[first]) == depth + 1 else self.states[fallback].match
        self.states.append(_State(first, last, depth + 1, fallback, match))
        return len(self.states) - 1


_in_use: WeakValueDictionary[tuple[str, ...], _Automaton] = WeakValueDictionary()


class StopStrings:
    """Follows one text. Those that have the same stops share the work."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        key = tuple(stops)
        self._automaton = _in_use.get(key) or _in_use.setdefault(key, _Automaton(key))
        self._state = 0
        self._keep_stop = keep_stop
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str, may_stop: bool = True) -> str:
        """The text that is now safe to send. After a match, that is the last of it."""
        states, text = self._automaton.states, self._held + piece
        for end, character in enumerate(piece, len(self._held) + 1):
            self._state = self._automaton.move(self._state, character)
            if may_stop and (stop := states[self._state].match):
                self._held, self.matched = "", stop
                return text[: end if self._keep_stop else end - len(stop)]
        safe = len(text) - states[self._state].depth
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held
