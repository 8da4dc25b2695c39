"""The usual reply: reasoning between two tags, and then text with calls in it."""

from collections.abc import Sequence
from typing import NamedTuple

from inspan.text.replies.call_formats import MISTRAL, CallFormat
from inspan.text.replies.dialect import Dialect, Grammar, Stage, ThoughtMarks
from inspan.text.replies.lark import Lark, either
from inspan.text.replies.scanner import Reading, Scanner
from inspan.text.tools import Tool, Tools

_GAP = r"/\n{1,2}/?"  # between reasoning and the answer


class Thought(NamedTuple):
    opening: str
    closing: str
    dropped: tuple[str, ...] = ()  # markers around the answer


class Tagged(Dialect):
    def __init__(self, calls: CallFormat, thought: Thought) -> None:
        self._calls = calls
        self._thought = thought
        # Qwen3.5 at times goes straight from its reasoning into a call.
        self._openers = () if calls.is_whole_reply else calls.openers
        self.ends_of_reasoning = (thought.closing, *self._openers[:1])
        self.ends_of_turn = calls.ends_of_turn
        self.has_short_ids = calls is MISTRAL

    def markers_for(self, tools: Tools) -> tuple[str, ...]:
        opening, closing, dropped = self._thought
        return (*(self._calls.pictures if tools else ()), opening, closing, *dropped)

    def stage(self, prompt: str, continued: str | None) -> Stage:
        opening, closing, _ = self._thought
        if continued:
            return (
                "thinking" if continued.rfind(opening) > continued.rfind(closing) else "answering"
            )
        end = prompt.rstrip()
        if end.endswith(opening):
            return "thinking"
        return "answering" if end.endswith(closing) else "may_think"

    def thought_marks(self, stage: Stage, tools: Tools) -> ThoughtMarks:
        opening, closing, _ = self._thought
        ends = closing, *self._calls_in(tools)
        return ThoughtMarks("" if stage == "thinking" else opening, ends, closing)

    def needs_reading(self, stage: Stage, tools: Tools) -> bool:
        return stage != "answering" or bool(tools or self._thought.dropped)

    def read(self, scanner: Scanner, stage: Stage, tools: Tools) -> Reading[None]:
        opening, closing, dropped = self._thought
        if stage != "answering":
            tag = yield from scanner.take(opening, closing)
            if tag != closing and (tag or stage == "thinking"):
                yield from scanner.skip_space()
                end, _ = yield from scanner.prose("reasoning", closing, *self._calls_in(tools))
                scanner.position -= len(end) * (end != closing)
            if tag or stage == "thinking":
                yield from scanner.skip_space()
        if tools:
            yield from self._calls.read(scanner, tools, dropped)
        else:
            yield from scanner.text_without(dropped)

    def grammar(
        self, lark: Lark, stage: Stage, answer: str, tools: Sequence[Tool], several: bool
    ) -> Grammar | None:
        opening, closing, _ = self._thought
        choices = [answer] if answer else []
        if tools:
            # A model with no token to open a call may not know the format, and would repeat one.
            layout = self._calls.layouts[0]
            several &= lark.is_token(layout.opener) or bool(layout.closing)
            choices.append(self._calls.grammar(lark, tools, several))
        body = either(choices)
        if stage == "thinking":
            if answer or lark.is_token(closing):
                return Grammar(lark.grammar(f"{_GAP} {body}"), closing)
            # With no token to end its reasoning, it might never come to the call that it owes.
            return Grammar(lark.grammar(f"{lark.text(closing)} {_GAP} {body}"))
        thought = lark.reasoning(lark.text(opening), closing, _GAP) if stage == "may_think" else ""
        return Grammar(lark.grammar(f"{thought} {body}")) if thought or tools else None

    def grammar_once_calling(
        self, lark: Lark, stage: Stage, tools: Sequence[Tool], several: bool
    ) -> Grammar | None:
        calls = self._calls
        if calls.is_whole_reply:
            return self.grammar(lark, stage, calls.text_without_calls(lark, tools), tools, several)
        rest = calls.grammar(lark, tools, several, calls.trigger)
        return Grammar(lark.grammar(rest), calls.trigger)

    def _calls_in(self, tools: Tools) -> tuple[str, ...]:
        """The openers that end reasoning. Any that sets off a strict tool's grammar must."""
        if any(tool.is_strict for tool in tools.values()):
            return self._openers
        return self._openers[:1] if tools else ()
