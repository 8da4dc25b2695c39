"""The parsers by name, and picking them from a chat template."""

from collections.abc import Sequence
from typing import NamedTuple

from inspan.text.replies.call_formats import CallFormat, Hermes, LlamaJson, Mistral, QwenXml
from inspan.text.replies.dialect import Dialect, Grammar, Stage
from inspan.text.replies.harmony import Harmony
from inspan.text.replies.lark import Lark, either
from inspan.text.replies.scanner import Reading, Scanner
from inspan.text.tools import Tool, Tools

_GAP = r"/\n{1,2}/?"  # between reasoning and the answer


class Tags(NamedTuple):
    opening: str
    closing: str


_THINK, _MISTRAL_THINK = Tags("<think>", "</think>"), Tags("[THINK]", "[/THINK]")
_HARMONY_TOOLS, _HARMONY_REASONING = "openai", "openai_gptoss"
_CALL_FORMATS: dict[str, CallFormat] = {
    "hermes": Hermes(),
    "mistral": Mistral(),
    "llama3_json": LlamaJson(),
    "qwen3_coder": QwenXml(),
    "qwen3_xml": QwenXml(),
}
_TAGS = {"qwen3": _THINK, "deepseek_r1": _THINK, "mistral": _MISTRAL_THINK}
TOOL_PARSERS = (*_CALL_FORMATS, _HARMONY_TOOLS)
REASONING_PARSERS = (*_TAGS, _HARMONY_REASONING)
# A template that holds the text on the left writes in the format on the right. The first wins.
_TOOL_SIGNS = {
    "<|channel|>": _HARMONY_TOOLS,
    "[TOOL_CALLS]": "mistral",
    "<parameter=": "qwen3_xml",
    '"parameters": dictionary': "llama3_json",
}
_REASONING_SIGNS = {_THINK.closing: "qwen3", _MISTRAL_THINK.closing: "mistral"}


class _Tagged(Dialect):
    """Reasoning between two tags, if the model has any, and then text with calls in it."""

    def __init__(self, calls: CallFormat, tags: Tags | None) -> None:
        self._calls = calls
        self._tags = tags
        # Qwen3.5 at times goes straight from its reasoning into a call.
        self.ends_of_reasoning = (tags.closing, *calls.openers[:1]) if tags else ()
        self.has_short_ids = isinstance(calls, Mistral)

    def markers_for(self, tools: Tools) -> tuple[str, ...]:
        return (*(self._calls.markers if tools else ()), *(self._tags or ()))

    def stage(self, prompt: str, continued: str | None) -> Stage:
        if self._tags is None:
            return "answering"
        opening, closing = self._tags
        if continued:
            return (
                "thinking" if continued.rfind(opening) > continued.rfind(closing) else "answering"
            )
        end = prompt.rstrip()
        if end.endswith(opening):
            return "thinking"
        return "answering" if end.endswith(closing) else "may_think"

    def needs_reading(self, stage: Stage, tools: Tools) -> bool:
        return stage != "answering" or bool(tools)

    def read(self, scanner: Scanner, stage: Stage, tools: Tools) -> Reading[None]:
        if self._tags and stage != "answering":
            has_opened = yield from scanner.take(self._tags.opening)
            if has_opened or stage == "thinking":
                yield from scanner.skip_space()
                ends = self.ends_of_reasoning if tools else (self._tags.closing,)
                end, _ = yield from scanner.prose("reasoning", *ends)
                if end != self._tags.closing:
                    scanner.position -= len(end)
                yield from scanner.skip_space()
        if tools:
            yield from self._calls.read(scanner, tools)
        else:
            yield from scanner.prose("text")

    def grammar(
        self, lark: Lark, stage: Stage, answer: str, tools: Sequence[Tool], several: bool
    ) -> Grammar:
        choices = [answer] if answer else []
        if tools:
            # A model with no token to open a call may not know the format, and would repeat one.
            several &= all(map(lark.is_token, self._calls.openers[:1]))
            choices.append(" ".join(self._calls.grammar(lark, tools, several)))
        body = either(choices)
        if self._tags is None or stage == "answering":
            return Grammar(lark.grammar(body))
        opening, closing = self._tags
        if stage == "thinking":
            if answer or lark.is_token(closing):
                return Grammar(lark.grammar(f"{_GAP} {body}"), closing)
            # With no token to end its reasoning, it might never come to the call that it owes.
            return Grammar(lark.grammar(f"{lark.marker(closing)} {_GAP} {body}"))
        thought = lark.reasoning(lark.marker(opening), closing, _GAP)
        return Grammar(lark.grammar(f"{thought} {body}"))

    def grammar_once_calling(
        self, lark: Lark, tools: Sequence[Tool], several: bool
    ) -> Grammar | None:
        if not self._calls.trigger:
            return None
        _, rest = self._calls.grammar(lark, tools, several)
        return Grammar(lark.grammar(rest), self._calls.trigger)


def pick_dialect(template: str, tool_parser: str | None, reasoning_parser: str | None) -> Dialect:
    """A parser that is not named is picked from the template's source."""
    tool_parser = tool_parser or _first_shown(_TOOL_SIGNS, template) or "hermes"
    reasoning_parser = reasoning_parser or _first_shown(_REASONING_SIGNS, template)
    if tool_parser == _HARMONY_TOOLS or reasoning_parser == _HARMONY_REASONING:
        return Harmony()
    return _Tagged(
        _CALL_FORMATS[tool_parser], _TAGS[reasoning_parser] if reasoning_parser else None
    )


def _first_shown(signs: dict[str, str], template: str) -> str | None:
    return next((parser for sign, parser in signs.items() if sign in template), None)
