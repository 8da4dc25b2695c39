"""From each kind of constraint to a grammar that llguidance reads."""

import functools
import json
import re
from collections.abc import Callable

from llguidance import LLMatcher, grammar_from
from llguidance.gbnf_to_lark import any_to_lark

from inspan.core.protocol.request import Constraint
from inspan.engine.grammar.optional_runs import OptionalRuns
from inspan.engine.grammar.schemas import enforceable, subschemas

# Room to indent, but none to wander: llguidance's own default has no bound.
_WHITESPACE = r"\x20|\n[\x20\t]{0,20}"
_COMPACT = {"whitespace_flexible": False}
_LARK_PIECE = re.compile(
    r'"(?:\\.|[^"\\])*"|(?:#|//).*|/(?P<regex>(?:\\.|[^/\\])+)/|(?P<json>%json\s*)|(?P<token><[^<>\s]+>)'
)


def grammar_of(constraint: Constraint, has_failed: bool) -> tuple[str, str]:
    """The grammar, and a stand-in with no special tokens, which needs no model's vocabulary.

    Once it `has_failed` to compile, its schemas are searched for the cause.
    """
    source, runs = constraint.source, OptionalRuns()
    spell_schema = functools.partial(_schema, constraint.whitespace, runs, has_failed)
    if constraint.kind == "grammar":
        return _lark(any_to_lark(source), runs, spell_schema)
    if constraint.kind == "json":
        grammar = LLMatcher.grammar_from_json_schema(spell_schema(json.loads(source)))
    elif constraint.kind == "choice":
        options = (json.dumps(option, ensure_ascii=False) for option in json.loads(source))
        grammar = LLMatcher.grammar_from_lark("start: " + " | ".join(options))
    else:
        runs.check_regex(source)
        grammar = grammar_from("regex", source)
    return grammar, grammar


def _schema(whitespace: str | None, runs: OptionalRuns, is_suspect: bool, schema: object) -> str:
    """With our rule for whitespace, unless it has one of its own."""
    schema = {} if schema is True else schema
    if not isinstance(schema, dict) or not isinstance(own := schema.get("x-guidance", {}), dict):
        raise ValueError("a schema, and its x-guidance, must be JSON objects")
    runs.check_regex(str(own.get("whitespace_pattern", whitespace or "")))
    for part, _ in subschemas(schema):
        if isinstance(pattern := part.get("pattern"), str):
            runs.check_regex(pattern)
        if isinstance(patterns := part.get("patternProperties"), dict):
            runs.check_regex("|".join(patterns))
    schema = enforceable(schema, is_suspect)
    rule = _COMPACT if whitespace == "" else {"whitespace_pattern": whitespace or _WHITESPACE}
    has_rule = "whitespace_pattern" in own or own.get("whitespace_flexible") is False
    return json.dumps(schema if has_rule else schema | {"x-guidance": rule | own})


def _lark(lark: str, runs: OptionalRuns, spell_schema: Callable[[object], str]) -> tuple[str, str]:
    runs.check_terminals(lark)
    pieces, stand_ins = [], []
    position = 0
    while found := _LARK_PIECE.search(lark, position):
        piece, position = lark[position : found.end()], found.end()
        if found["json"]:
            schema, position = json.JSONDecoder().raw_decode(lark, position)
            piece += spell_schema(schema)
        elif found["regex"]:
            runs.check_regex(found["regex"])
        pieces.append(piece)
        stand_ins.append(piece.removesuffix(found[0]) + '"<>"' if found["token"] else piece)
    grammar, stand_in = ("".join([*some, lark[position:]]) for some in (pieces, stand_ins))
    return LLMatcher.grammar_from_lark(grammar), LLMatcher.grammar_from_lark(stand_in)
