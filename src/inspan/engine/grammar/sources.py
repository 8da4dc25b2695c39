"""From each kind of constraint to a grammar that llguidance reads."""

import json
import re

from llguidance import LLMatcher, grammar_from
from llguidance.gbnf_to_lark import any_to_lark

from inspan.core.request import Constraint

# Room to indent, but none to wander: llguidance's own default has no bound.
_WHITESPACE = r"\x20|\n[\x20\t]{0,20}"
_COMPACT = {"whitespace_flexible": False}
# Strings, comments and regular expressions are matched only so as to be passed over.
_LARK_PIECE = re.compile(r'"(?:\\.|[^"\\])*"|(?:#|//).*|/(?:\\.|[^/\\])+/|(%json\s*)')


def grammar_of(constraint: Constraint) -> str:
    source, whitespace = constraint.source, constraint.whitespace
    if constraint.kind == "json":
        return LLMatcher.grammar_from_json_schema(_spaced(json.loads(source), whitespace))
    if constraint.kind == "grammar":
        return LLMatcher.grammar_from_lark(_with_spaced_schemas(any_to_lark(source), whitespace))
    if constraint.kind == "choice":
        options = (json.dumps(option, ensure_ascii=False) for option in json.loads(source))
        return LLMatcher.grammar_from_lark("start: " + " | ".join(options))
    return grammar_from("regex", source)


def _spaced(schema: object, whitespace: str | None) -> str:
    """The schema with our rule for whitespace, unless it has one of its own."""
    schema = {} if schema is True else schema
    if not isinstance(schema, dict) or not isinstance(own := schema.get("x-guidance", {}), dict):
        raise ValueError("a schema, and its x-guidance, must be JSON objects")
    rule = _COMPACT if whitespace == "" else {"whitespace_pattern": whitespace or _WHITESPACE}
    has_rule = "whitespace_pattern" in own or own.get("whitespace_flexible") is False
    return json.dumps(schema if has_rule else schema | {"x-guidance": rule | own})


def _with_spaced_schemas(lark: str, whitespace: str | None) -> str:
    pieces = []
    copied = position = 0
    while piece := _LARK_PIECE.search(lark, position):
        position = piece.end()
        if piece[1]:
            schema, end = json.JSONDecoder().raw_decode(lark, position)
            pieces += [lark[copied:position], _spaced(schema, whitespace)]
            copied = position = end
    return "".join([*pieces, lark[copied:]])
