"""How one model lays out a reply: where its reasoning is, and how it writes calls."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

from inspan.text.replies.lark import Lark
from inspan.text.replies.scanner import Event, Reading, Scanner
from inspan.text.tools import MISTRAL_ID_LENGTH, Tool, Tools

Stage = Literal["may_think", "thinking", "answering"]  # where a prompt leaves the model


class Grammar(NamedTuple):
    lark: str
    after: str = ""  # the model is free until it has written this marker


class ThoughtMarks(NamedTuple):
    opening: str  # empty if the prompt has it
    ends: tuple[str, ...]  # any of which shows that the reasoning is over
    closing: str  # what leads from the reasoning to the answer


class Dialect(ABC):
    ends_of_reasoning: tuple[str, ...]
    ends_of_turn: tuple[str, ...] = ()  # that the model's config may not list
    has_short_ids = False

    @abstractmethod
    def markers_for(self, tools: Tools) -> tuple[str, ...]:
        """Texts whose special tokens must reach the reader."""

    @abstractmethod
    def stage(self, prompt: str, continued: str | None) -> Stage:
        """`continued` is the final message's text, if the model is to go on with it."""

    @abstractmethod
    def thought_marks(self, stage: Stage, tools: Tools) -> ThoughtMarks: ...

    @abstractmethod
    def needs_reading(self, stage: Stage, tools: Tools) -> bool:
        """False if the reply can only be plain text."""

    @abstractmethod
    def read(self, scanner: Scanner, stage: Stage, tools: Tools) -> Reading[None]: ...

    @abstractmethod
    def grammar(
        self, lark: Lark, stage: Stage, answer: str, tools: Sequence[Tool], several: bool
    ) -> Grammar | None:
        """Any reasoning, and then the `answer` (in Lark) or calls. None if that adds nothing."""

    @abstractmethod
    def grammar_once_calling(
        self, lark: Lark, stage: Stage, tools: Sequence[Tool], several: bool
    ) -> Grammar | None:
        """Leaves the model free until it begins a call."""

    def new_call_id(self, prefix: str) -> str:
        digits = uuid.uuid4().hex
        return digits[:MISTRAL_ID_LENGTH] if self.has_short_ids else f"{prefix}_{digits[:24]}"


class ReplyReader:
    """Turns the pieces of one reply into events."""

    def __init__(self, dialect: Dialect, stage: Stage, tools: Tools) -> None:
        self._scanner = Scanner()
        self._reading = dialect.read(self._scanner, stage, tools)

    def push(self, piece: str, is_last: bool) -> list[Event]:
        scanner = self._scanner
        scanner.text += piece
        scanner.has_ended, scanner.events = is_last, []
        next(self._reading, None)
        return scanner.events
