"""Pieces of llguidance's Lark, for grammars that make a model write in its own format."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from inspan.text.tokenizer import Tokenizer
from inspan.text.tools import Tool

# Free spacing would let a small model write blanks until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def json_value(schema: Mapping[str, Any], **options: bool) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT | options})}"


def arguments_of(tool: Tool) -> str:
    """Unless the tool is strict, a keyword that no grammar can enforce is passed over."""
    schema = {"type": "object", **tool.parameters}
    if "properties" in schema or not tool.parameters:
        schema.setdefault("additionalProperties", False)
    return json_value(schema, lenient=not tool.is_strict, coerce_one_of=True)


class Lark:
    """Spells markers, which are special tokens for some models and plain text for others."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: list[str] = []

    def is_token(self, marker: str) -> bool:
        return self._tokenizer.token_id(marker) in self._tokenizer.special_tokens

    def marker(self, marker: str) -> str:
        return (
            f"<[{self._tokenizer.token_id(marker)}]>" if self.is_token(marker) else literal(marker)
        )

    def text_through(self, marker: str) -> str:
        """Any text, and then the first such marker."""
        if self.is_token(marker):
            return f"{_ANY_TEXT} {self.marker(marker)}"
        return self.rule(f"{_ANY_TEXT} {literal(marker)}", "[lazy]")

    def rule(self, expression: str, attributes: str = "") -> str:
        """A name for the expression, so that it is compiled once however often it is used."""
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])
