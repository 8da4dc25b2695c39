"""Pieces of llguidance's Lark, for grammars that make a model write in its own format."""

import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from inspan.core.protocol.request import Constraint
from inspan.text.tokenizer import Tokenizer
from inspan.text.tools import Tool

# Free spacing would let a small model write blanks until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_TEXT = "/(?s:.*)/"
_AN_ID = "/[a-zA-Z0-9_]{1,32}/"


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


def escaped(text: str) -> str:
    """For a regular expression in Lark."""
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def arguments_of(tool: Tool) -> str:
    schema = {**tool.parameters, "type": "object"}
    if lists_every_argument(tool.parameters):  # or a model might make up others without end
        schema.setdefault("additionalProperties", False)
    return json_of(schema, tool)


def json_of(schema: Mapping[str, Any], tool: Tool) -> str:
    """Unless the tool is strict, a keyword that no grammar can enforce is passed over."""
    options = _LAYOUT | {"lenient": not tool.is_strict, "coerce_one_of": True}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def lists_every_argument(schema: Mapping[str, Any]) -> bool:
    match {"required": [], **schema}:
        case {"properties": dict(listed), "required": list(required)}:
            is_composed = any(key in schema for key in ("$ref", "allOf", "anyOf", "oneOf"))
            return not is_composed and all(str(name) in listed for name in required)
    return not schema


class Lark:
    """Spells markers, which are special tokens for some models and plain text for others."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._pieces = functools.cache(self._split)
        self._names: dict[str, str] = {}  # of rules and terminals, by what they stand for

    def is_token(self, marker: str) -> bool:
        """llguidance counts every added token in angle brackets as special, as Qwen's are not."""
        token = self._tokenizer.added_tokens.get(marker)
        is_bracketed = token is not None and marker[0] == "<" and marker[-1] == ">"
        return is_bracketed or token in self._tokenizer.special_tokens

    def text(self, picture: str, name: str = "") -> str:
        """Space stands alone, since the lexer never goes back on a longer match."""
        spelled = []
        for piece in self._pieces(picture):
            if self.is_token(piece):
                spelled.append(f"<[{self._tokenizer.added_tokens[piece]}]>")
            elif piece == "$id":
                spelled.append(_AN_ID)
            else:
                quoted = literal(name)[1:-1] if '"$name"' in piece else name
                before, words, after = piece.partition(piece.strip() or piece[0])
                parts = [*before, words.replace("$name", quoted), *after]
                spelled += map(literal, parts)
        return " ".join(spelled)

    def bare_text(self, allowed: Sequence[str] | str, ends: Sequence[str], closing: str) -> str:
        """One of some strings, or a match of a regex that has no end in it. Then `closing`."""
        first = next(iter(self._pieces(closing)))
        joined = "" if self.is_token(first) else first  # one lexeme, or the text would run into it
        if isinstance(allowed, str):
            body = f"(/{allowed}/ & ~/(?s:.*({'|'.join(map(escaped, ends))}).*)/)"
        else:
            body = either(map(literal, allowed))
        text = self.terminal(f"{body} {literal(joined)}" if joined else body)
        return f"{text} {self.text(closing.removeprefix(joined))}"

    def reasoning(self, opening: str, closing: str, following: str) -> str:
        """Free text that the model may put first. One with no token to end it would not know to."""
        if not self.is_token(closing):
            return ""
        return f"({opening} {ANY_TEXT} {self.text(closing)} {following})?"

    def rule(self, expression: str) -> str:
        """A name for the expression, so that it is compiled once however often it is used."""
        return self._names.setdefault(expression, f"rule_{len(self._names)}")

    def terminal(self, expression: str) -> str:
        return self._names.setdefault(expression, f"TEXT_{len(self._names)}")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{n}: {e}" for e, n in self._names.items())])

    def _split(self, picture: str) -> list[str]:
        markers = filter(self.is_token, self._tokenizer.added_in(picture))
        pattern = "|".join(map(re.escape, ["$id", *sorted(markers, key=len, reverse=True)]))
        return list(filter(None, re.split(f"({pattern})", picture)))
