"""A cursor over text that is still arriving.

A reader is a generator that yields whenever it needs more text. It is written as if it had the
whole, so its result cannot depend on where the pieces were cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import Literal, NamedTuple, TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], object]
Kind = Literal["text", "reasoning", "call", "arguments"]
_SPACE = re.compile(r"\s*")


class Event(NamedTuple):
    """A `call` holds the function's name. The `arguments` after it join into a JSON object."""

    kind: Kind
    text: str


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.has_ended = False
        self.events: list[Event] = []

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            self.events.append(Event(kind, text))

    def sink(self, kind: Kind) -> Sink:
        return functools.partial(self.emit, kind)

    def advance(self, end: int) -> str:
        start, self.position = self.position, end
        return self.text[start:end]

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.position == len(self.text) and not self.has_ended:
            yield
        return self.text[self.position : self.position + 1]

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Takes what a pattern of the form `[…]*` matches."""
        start = self.position
        while True:
            match = characters.match(self.text, self.position)
            self.position = match.end() if match else self.position
            if self.position < len(self.text) or self.has_ended:
                return self.text[start : self.position]
            yield

    def skip_space(self) -> Reading[str]:
        return self.run(_SPACE)

    def take(self, *words: str, after_space: bool = True) -> Reading[str]:
        """Takes whichever word comes next. If none does, the cursor stays."""
        start = self.position
        if after_space:
            yield from self.skip_space()
        for word in words:
            while not self.text.startswith(word, self.position):
                ahead = self.text[self.position : self.position + len(word)]
                if self.has_ended or not word.startswith(ahead):
                    break
                yield
            else:
                self.position += len(word)
                return word
        self.position = start
        return ""

    def sees(self, reading: Reading[object]) -> Reading[bool]:
        """Whether that finds something. The cursor stays."""
        start = self.position
        found = yield from reading
        self.position = start
        return bool(found)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Hands on the text before the first marker, then takes that marker and returns it."""
        pattern = _any_of(markers)
        while not (match := pattern.search(self.text, self.position)):
            if self.has_ended:
                sink(self.advance(len(self.text)))
                return ""
            rest = self.text[self.position :]
            safe = min((_start_of_partial_match(rest, m) for m in markers), default=len(rest))
            sink(self.advance(self.position + safe))
            yield
        sink(self.advance(match.start()))
        return self.advance(match.end())

    def collect(self, *markers: str) -> Reading[tuple[str, str]]:
        """The text before the first marker, and that marker."""
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def prose(self, kind: Kind, *markers: str) -> Reading[tuple[str, str]]:
        """Emits text up to a marker. Returns the marker, and the unsent space before it."""
        space = ""

        def emit_all_but_space(piece: str) -> None:
            nonlocal space
            if words := piece.rstrip():
                self.emit(kind, space + words)
                space = ""
            space += piece[len(words) :]

        marker = yield from self.until(markers, emit_all_but_space if markers else self.sink(kind))
        if not marker:
            self.emit(kind, space)
        return marker, space

    def text_without(self, dropped: tuple[str, ...], *markers: str) -> Reading[tuple[str, str]]:
        """As `prose`, but goes on past the `dropped` markers."""
        while (found := (yield from self.prose("text", *dropped, *markers)))[0] in dropped:
            yield from self.skip_space()
        return found


def _start_of_partial_match(text: str, marker: str) -> int:
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)


@functools.lru_cache(maxsize=256)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
