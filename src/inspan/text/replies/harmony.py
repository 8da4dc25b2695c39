"""gpt-oss's format: a reply is several messages, and each one's header says what it holds.

<|channel|>analysis<|message|>…<|end|>
<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{…}<|call|>
"""

import re
from collections.abc import Sequence

from inspan.text.replies.dialect import Dialect, Grammar, Stage, ThoughtMarks
from inspan.text.replies.json_calls import read_arguments
from inspan.text.replies.lark import ANY_TEXT, Lark, arguments_of, either, literal
from inspan.text.replies.scanner import Kind, Reading, Scanner
from inspan.text.tools import Tool, Tools

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_HEADER_MARKERS = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE)
_END, _CALL = "<|end|>", "<|call|>"
_ENDS = (_END, _CALL, "<|return|>")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class Harmony(Dialect):
    ends_of_reasoning = (_END,)
    ends_of_turn = (_CALL,)

    def markers_for(self, tools: Tools) -> tuple[str, ...]:
        return (*_HEADER_MARKERS, *_ENDS)

    def stage(self, prompt: str, continued: str | None) -> Stage:
        return "may_think" if continued is None else "answering"

    def thought_marks(self, stage: Stage, tools: Tools) -> ThoughtMarks:
        """With tools, the model must be left to choose between a call and an answer."""
        header = "" if tools else f"{_CHANNEL}final{_MESSAGE}"
        closing = f"{_END}{_START}assistant{header}"
        return ThoughtMarks(f"{_CHANNEL}analysis{_MESSAGE}", _ENDS, closing)

    def needs_reading(self, stage: Stage, tools: Tools) -> bool:
        return True

    def read(self, scanner: Scanner, stage: Stage, tools: Tools) -> Reading[None]:
        while (yield from scanner.peek()):
            header = yield from scanner.take(_START, _CHANNEL, "to=")
            if header:
                header += (yield from scanner.collect(_MESSAGE))[0]
                if not (yield from scanner.peek()):
                    return
            if recipient := _RECIPIENT.search(header):
                scanner.emit("call", recipient[1])
                yield from read_arguments(scanner, scanner.sink("arguments"))
                yield from scanner.collect(*_ENDS)
            else:
                kind: Kind = "reasoning" if f"{_CHANNEL}analysis" in header else "text"
                yield from scanner.until(_ENDS, scanner.sink(kind))

    def grammar(
        self, lark: Lark, stage: Stage, answer: str, tools: Sequence[Tool], several: bool
    ) -> Grammar:
        if stage == "answering" and answer:
            return Grammar(lark.grammar(answer))
        start, channel, constrain, message = map(lark.text, _HEADER_MARKERS)
        analysis = lark.reasoning(f'{channel} "analysis" {message}', _END, f'{start} "assistant"')
        choices = [f'"final" {message} {answer}'] if answer else []
        for tool in tools:
            header = literal(f"commentary to=functions.{tool.name} ")
            choices.append(f'{header} {constrain} "json" {message} {arguments_of(tool)}')
        preamble = ""
        if answer == ANY_TEXT:
            header = f'{channel} "commentary" {message}'
            preamble = lark.reasoning(header, _END, f'{start} "assistant"')
        return Grammar(lark.grammar(f"{analysis} {preamble} {channel} {either(choices)}"))

    def grammar_once_calling(
        self, lark: Lark, stage: Stage, tools: Sequence[Tool], several: bool
    ) -> Grammar:
        return self.grammar(lark, stage, ANY_TEXT, tools, several)
