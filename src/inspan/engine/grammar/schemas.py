"""Finding the keywords of a JSON schema that llguidance cannot enforce."""

import functools
import json
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher, LLTokenizer

Schema = dict[str, Any]
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_PATTERNS = "patternProperties"


def subschemas(schema: object, place: str = "#") -> Iterator[tuple[Schema, str]]:
    """Each comes before its own are looked for, so that it may lose some."""
    if isinstance(schema, list):
        for index, one in enumerate(schema):
            yield from subschemas(one, f"{place}/{index}")
    elif isinstance(schema, dict):
        yield schema, place
        for keyword, value in schema.items():
            if keyword in _NESTED:
                yield from subschemas(value, f"{place}/{keyword}")
            elif keyword in _NAMED and isinstance(value, dict):
                for name, one in value.items():
                    yield from subschemas(one, f"{place}/{keyword}/{name}")


def enforceable(schema: Schema, is_suspect: bool) -> Schema:
    """Raises ValueError by keyword, unless the schema is `lenient`. That one loses the keyword.

    Most of the search is made only if the schema `is_suspect`, since it takes as long as compiling.
    """
    options = schema.get("x-guidance", {})

    def give_up(keyword: str, place: str, reason: str) -> None:
        if not options.get("lenient"):
            raise ValueError(f"`{keyword}` at {place[:200]} cannot be enforced: {reason}")

    if is_suspect and _problem(schema):
        for part, place in subschemas(schema):
            for keyword in [key for key in part if key != "x-guidance"]:
                if reason := _problem(_alone(keyword, part.get(keyword)) | {"x-guidance": options}):
                    give_up(keyword, place, reason)
                    part.pop(keyword, None)
                    if keyword == _PATTERNS:  # or the names that it allowed would be forbidden
                        part.pop("additionalProperties", None)
        if options.get("lenient") and _problem(schema):  # such as bounds that contradict
            return {key: schema[key] for key in ("type", "x-guidance") if key in schema}
    for part, place in subschemas(schema):
        if _has_spent_patterns(part):
            give_up(_PATTERNS, place, "it matches no name but those that `properties` lists")
            listed = part["properties"]
            for pattern, demands in part.pop(_PATTERNS).items():
                for name in listed:
                    if not _problem({"const": name, "pattern": pattern}):
                        listed[name] = {"allOf": [listed[name], demands]}
    return schema


def _alone(keyword: str, value: object) -> Schema:
    """A schema with nothing else, in which the keyword's own subschemas ask for nothing."""
    if value is None or (keyword == "$ref" and str(value).startswith("#")):
        return {}
    if keyword in _NAMED and isinstance(value, dict):
        value = dict.fromkeys(value, True)
    elif keyword in _NESTED:
        value = [True] if isinstance(value, list) else True
    return {keyword: value}


def _problem(schema: Schema) -> str:
    return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))


def _has_spent_patterns(schema: Schema) -> bool:
    """llguidance lets a model begin one more member, and only then finds no name for it."""
    listed, patterns = schema.get("properties"), schema.get(_PATTERNS)
    if not (isinstance(listed, dict) and isinstance(patterns, dict) and listed and patterns):
        return False
    if schema.get("additionalProperties", True) is not False:
        return False
    names = dict.fromkeys(listed, True)
    keys = {"properties": names, _PATTERNS: dict.fromkeys(patterns, True), "required": list(names)}
    grammar = LLMatcher.grammar_from_json_schema(keys | {"additionalProperties": False})
    parser = LLMatcher(bytes_as_tokens(), grammar, log_level=0)
    whole = json.dumps(names, separators=(",", ":"), ensure_ascii=False)
    text = f"{whole[:-1]},".encode()
    if parser.try_consume_tokens(list(text)) < len(text):
        return False
    return not parser.validate_tokens(list(b'"'))


@functools.cache
def bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")
