"""One choice's deltas, as parts that open, grow and close: reasoning, text and calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from inspan.front.requests.completion import Delta
from inspan.server.chat.turn import Turn
from inspan.text.replies.scanner import Event

PartKind = Literal["text", "reasoning", "call"]


@dataclass(slots=True, eq=False)
class Part:
    """A call's text is its arguments, in JSON."""

    kind: PartKind
    index: int
    name: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Step(NamedTuple):
    action: Literal["open", "grow", "close"]
    part: Part
    text: str = ""


class Answer:
    def __init__(self, turn: Turn, call_id_prefix: str = "call") -> None:
        self.parts: list[Part] = []
        self.calls: list[Part] = []
        self._turn = turn
        self._call_id_prefix = call_id_prefix
        self._reader = None if turn.is_plain else turn.new_reader()
        self._has_reasoned = self._is_dropping_call = False
        self._steps: list[Step] = []

    def absorb(self, delta: Delta) -> list[Step]:
        self._steps = []
        is_last = delta.finish_reason is not None
        if self._reader:
            for event in self._reader.push(delta.text, is_last):
                self._follow(event)
        elif delta.text:
            self._follow(Event("text", delta.text))
        if is_last and self.parts:
            self._steps.append(Step("close", self.parts[-1]))
        return self._steps

    def joined(self, kind: PartKind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def reasoning_tokens(self, tokens: Sequence[int]) -> int:
        return self._turn.count_reasoning(tokens) if self._has_reasoned else 0

    def _follow(self, event: Event) -> None:
        kind, text = event
        turn = self._turn
        self._has_reasoned |= kind == "reasoning"
        if kind == "call":
            is_one_too_many = bool(self.calls) and not turn.chat.tool_choice.several
            self._is_dropping_call = is_one_too_many or not turn.tools
            if not self._is_dropping_call:
                self._open("call", text, turn.dialect.new_call_id(self._call_id_prefix))
                self.calls.append(self.parts[-1])
        elif kind == "arguments":
            if not self._is_dropping_call:
                self._grow(text)
        elif kind == "text" or turn.chat.shows_reasoning:
            if not self.parts or self.parts[-1].kind != kind:
                self._open(kind)
            self._grow(text)

    def _open(self, kind: PartKind, name: str = "", call_id: str = "") -> None:
        if self.parts:
            self._steps.append(Step("close", self.parts[-1]))
        self.parts.append(Part(kind, len(self.parts), name, call_id))
        self._steps.append(Step("open", self.parts[-1]))

    def _grow(self, text: str) -> None:
        part = self.parts[-1]
        part.pieces.append(text)
        if self._steps and self._steps[-1].action == "grow":
            text = self._steps.pop().text + text
        self._steps.append(Step("grow", part, text))
