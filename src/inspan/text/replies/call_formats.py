"""The ways in which models write tool calls. Each can read its calls, and describe them in Lark."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from inspan.text.replies.json_calls import read_arguments, read_call
from inspan.text.replies.lark import Lark, arguments_of, either, literal
from inspan.text.replies.scanner import Reading, Scanner
from inspan.text.replies.xml_calls import FUNCTION, read_function
from inspan.text.tools import MISTRAL_ID_LENGTH, Tool, Tools

_STRAY_BRACKETS = re.compile(r"[\s}\]]*")
_NAME = re.compile(r"[^\s\[\]{}<>]*")


class CallFormat(ABC):
    markers: ClassVar[tuple[str, ...]]
    openers: ClassVar[tuple[str, ...]] = ()  # each begins a call, wherever it stands
    # After this marker, the grammar is just what the model would write unforced.
    trigger: ClassVar[str] = ""

    def read(self, scanner: Scanner, tools: Tools) -> Reading[None]:
        """What opens like a call and turns out to be none is text."""
        while True:
            opener, space = yield from scanner.prose("text", *self.openers)
            if not opener:
                return
            start = scanner.position
            if (yield from self._read_calls(scanner, opener, tools)):
                yield from scanner.skip_space()
            else:
                scanner.position = start
                scanner.emit("text", space + opener)

    @abstractmethod
    def _read_calls(self, scanner: Scanner, opener: str, tools: Tools) -> Reading[bool]: ...

    @abstractmethod
    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool) -> tuple[str, str]:
        """One call or more, as the opening marker and all that follows it."""


class Hermes(CallFormat):
    """`<tool_call>{"name": …, "arguments": …}</tool_call>`"""

    markers = ("<tool_call>", "</tool_call>")
    openers: ClassVar[tuple[str, ...]] = ("<tool_call>",)
    trigger = "<tool_call>"

    def _read_calls(self, scanner: Scanner, opener: str, tools: Tools) -> Reading[bool]:
        if opener == FUNCTION or (yield from scanner.take(FUNCTION)):
            is_call = yield from read_function(scanner, tools)
        else:
            is_call = yield from read_call(scanner)
        if is_call:
            yield from scanner.run(_STRAY_BRACKETS)
            yield from scanner.take("</tool_call>")
        return is_call

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool) -> tuple[str, str]:
        opening, closing = map(lark.marker, self.markers)
        rest = lark.rule(rf'"\n"? {_json_call(tools, "arguments")} "\n" {closing}')
        return opening, rf'{rest} ("\n" {opening} {rest})* "\n"?' if several else rest


class QwenXml(Hermes):
    """`<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`

    A forced call is written as Hermes' JSON, the one form in which a whole schema can be enforced.
    """

    openers = ("<tool_call>", FUNCTION)  # Qwen3-Coder often leaves out the outer tag
    trigger = ""


class Mistral(CallFormat):
    """`[TOOL_CALLS]name[ARGS]{…}` for each call, or in older models `[TOOL_CALLS][{…}, {…}]`."""

    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    openers = ("[TOOL_CALLS]",)
    trigger = "[TOOL_CALLS]"

    def _read_calls(self, scanner: Scanner, opener: str, tools: Tools) -> Reading[bool]:
        if (yield from scanner.take("[")):
            is_call = yield from read_call(scanner)
            while is_call and (yield from scanner.take(",")) and (yield from read_call(scanner)):
                pass
            yield from scanner.take("]")
            return is_call
        yield from scanner.skip_space()
        name = yield from scanner.run(_NAME)
        if (yield from scanner.take("[CALL_ID]")):
            yield from scanner.run(_NAME)
        has_marker = yield from scanner.take("[ARGS]")
        if not name or not (has_marker or (yield from scanner.peek()) == "{"):
            return False
        scanner.emit("call", name)
        yield from read_arguments(scanner, scanner.sink("arguments"))
        return True

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool) -> tuple[str, str]:
        opening, call_id, arguments = map(lark.marker, self.markers)
        an_id = f"/[a-zA-Z0-9]{{{MISTRAL_ID_LENGTH}}}/"
        if not lark.is_token("[ARGS]"):
            call = lark.rule(_json_call(tools, "arguments", rf'(", \"id\": \"" {an_id} "\"")?'))
            more = f'(", " {call})*' if several else ""
            return opening, f'" "? "[" {call} {more} "]"'
        between = f"({call_id} {an_id})? {arguments}" if lark.is_token("[CALL_ID]") else arguments
        rest = lark.rule(either(f"{literal(t.name)} {between} {arguments_of(t)}" for t in tools))
        return opening, f"{rest} ({opening} {rest})*" if several else rest


class LlamaJson(CallFormat):
    """A reply that starts with `{"name": …, "parameters": …}`, and names a tool that is offered."""

    markers = ()

    def read(self, scanner: Scanner, tools: Tools) -> Reading[None]:
        start = scanner.position
        yield from scanner.take("<|python_tag|>")
        while (yield from self._read_calls(scanner, "", tools)):
            yield from scanner.take(";", ",")
            yield from scanner.skip_space()
            start = scanner.position
        scanner.position = start
        yield from scanner.prose("text")

    def _read_calls(self, scanner: Scanner, opener: str, tools: Tools) -> Reading[bool]:
        return read_call(scanner, tools)

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool) -> tuple[str, str]:
        return "", _json_call(tools, "parameters")  # these models make one call a turn


def _json_call(tools: Sequence[Tool], key: str, last_member: str = "") -> str:
    def call(tool: Tool) -> str:
        head = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{key}": '
        return f'{literal(head)} {arguments_of(tool)} {last_member} "}}"'

    return either(map(call, tools))
