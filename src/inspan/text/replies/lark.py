"""Pieces of llguidance's Lark, for grammars that make a model write in its own format."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from inspan.core.request import Constraint
from inspan.text.tokenizer import Tokenizer
from inspan.text.tools import Tool

# Free spacing would let a small model write blanks until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def embedded(constraint: Constraint) -> str:
    """A caller's constraint, as a part of a larger grammar."""
    # Imported only now, since most servers never need it.
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    source = constraint.source
    if constraint.kind == "json":
        return f"%json {json.dumps(json.loads(source))}"
    if constraint.kind == "choice":
        return either(map(literal, json.loads(source)))
    if constraint.kind == "regex":
        return f"/{regex_to_lark(source, '')}/"
    return f"%lark {{\n{any_to_lark(source)}\n}}"


def arguments_of(tool: Tool) -> str:
    """Unless the tool is strict, a keyword that no grammar can enforce is passed over."""
    schema = {**tool.parameters, "type": "object"}
    if _lists_every_argument(tool.parameters):  # or a model might make up others without end
        schema.setdefault("additionalProperties", False)
    schema["x-guidance"] = _LAYOUT | {"lenient": not tool.is_strict, "coerce_one_of": True}
    return f"%json {json.dumps(schema)}"


def _lists_every_argument(schema: Mapping[str, Any]) -> bool:
    match {"required": [], **schema}:
        case {"properties": dict(listed), "required": list(required)}:
            is_composed = any(key in schema for key in ("$ref", "allOf", "anyOf", "oneOf"))
            return not is_composed and all(str(name) in listed for name in required)
    return not schema


class Lark:
    """Spells markers, which are special tokens for some models and plain text for others."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: list[str] = []

    def is_token(self, marker: str) -> bool:
        """llguidance counts every token in angle brackets as special, as Qwen's are not."""
        token = self._tokenizer.token_id(marker)
        return token in self._tokenizer.special_tokens or (token is not None and marker[0] == "<")

    def marker(self, marker: str) -> str:
        return (
            f"<[{self._tokenizer.token_id(marker)}]>" if self.is_token(marker) else literal(marker)
        )

    def reasoning(self, opening: str, closing: str, following: str) -> str:
        """Free text that the model may put first. One with no token to end it would not know to."""
        if not self.is_token(closing):
            return ""
        return f"({opening} /(?s:.*)/ {self.marker(closing)} {following})?"

    def rule(self, expression: str) -> str:
        """A name for the expression, so that it is compiled once however often it is used."""
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])
