"""A tool's schema as one grammar for each argument, for formats that write them one by one."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from inspan.text.replies.lark import Lark, either, json_of, lists_every_argument
from inspan.text.tools import Tool

_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_DEFINITIONS = ("$defs", "definitions")
_OF_AN_OBJECT = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_NOTES}
_OF_BARE_TEXT = {"type", "minLength", "maxLength", *_NOTES}
_MOST_COPIED_BYTES = 1 << 19
_TYPES_OF_VALUES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_DEEPEST_SCHEMA = 4
_LONGEST = 1 << 24  # more than any reply has


class Member(NamedTuple):
    key: str
    is_required: bool
    types: set[str]
    json: str  # in Lark
    # If its strings can go without quotes: the only ones allowed, or else a regex for any.
    bare: Sequence[str] | str | None


def members_of(tool: Tool) -> list[Member] | None:
    """None if the schema says more of the whole object than which members it has."""
    root = tool.parameters
    properties = root.get("properties", {})
    is_closed = root.get("additionalProperties", False) is False and lists_every_argument(root)
    if not (is_closed and root.keys() <= _OF_AN_OBJECT):
        return None
    definitions = {key: root[key] for key in _DEFINITIONS if key in root}
    size, copied, members = len(json.dumps(definitions)), 0, []
    required = set(map(str, root.get("required", ())))
    for key, schema in properties.items():
        text = json.dumps(schema)
        references = text.count('"$ref"')
        copied += size * bool(references)
        is_whole = references == sum(text.count(f'"$ref": "#/{name}/') for name in definitions)
        if not (isinstance(schema, dict) and is_whole and key.replace("-", "_").isidentifier()):
            return None
        if copied > _MOST_COPIED_BYTES:
            return None
        lark = json_of(definitions | schema if references else schema, tool)
        types = types_of(schema, root)
        members.append(Member(key, key in required, types, lark, _bare(schema, root)))
    return members


def in_order(lark: Lark, members: Sequence[Member], pairs: Sequence[str], between: str) -> str:
    """Each pair once, or not at all if it is optional."""
    first = later = ""
    for member, pair in zip(reversed(members), reversed(pairs), strict=True):
        pair = lark.rule(pair)
        if member.is_required:
            first, later = f"{pair} {later}", f"{lark.text(between)} {pair} {later}"
        else:
            first = either([f"{pair} {later}", first or '""'])
            later = f"({lark.text(between)} {pair})? {later}"
        first, later = lark.rule(first), lark.rule(later)
    return first


def types_of(schema: object, root: object, depth: int = 0) -> set[str]:
    """Those that the schema names. None at all means any."""
    if not isinstance(schema, dict) or depth > _DEEPEST_SCHEMA:
        return set()
    types = {name for name in _listed(schema.get("type")) if isinstance(name, str)}
    for value in _choices(schema):
        types |= _TYPES_OF_VALUES[type(value)]
    branches = [one for key in ("anyOf", "oneOf", "allOf") for one in _listed(schema.get(key))]
    branches.append(_target(schema, root))
    return types.union(*(types_of(branch, root, depth + 1) for branch in branches))


def fits(value: object, types: set[str]) -> bool:
    return bool(types & _TYPES_OF_VALUES[type(value)])


def part_of(schema: object, root: object, key: str | None) -> object:
    """The schema of an object's member or, with no key, of an array's items."""
    schema = _simplest(schema, root)
    return _member(_member(schema, "properties"), key) if key else _member(schema, "items")


def _bare(schema: object, root: object) -> Sequence[str] | str | None:
    schema = _simplest(schema, root)
    if not isinstance(schema, dict) or not types_of(schema, root) <= {"string", "null"}:
        return None
    if choices := _choices(schema):
        is_plain = schema.keys() <= {"type", "enum", "const", *_NOTES}
        return [choice for choice in choices if choice is not None] if is_plain else None
    match schema.get("minLength", 0), schema.get("maxLength", _LONGEST):
        case int(least), int(most) if 0 <= least <= most and schema.keys() <= _OF_BARE_TEXT:
            return f"(?s:.{{{least:d},{most if most < _LONGEST else ''}}})"
    return None


def _simplest(schema: object, root: object) -> object:
    """Looks through a reference, and through the choice of null that marks an optional value."""
    for _ in range(_DEEPEST_SCHEMA):
        if isinstance(schema, dict) and schema.keys() - _NOTES == {"$ref"}:
            schema = _target(schema, root)
        elif isinstance(schema, dict) and schema.keys() - _NOTES == {"anyOf"}:
            others = [one for one in _listed(schema["anyOf"]) if one != {"type": "null"}]
            schema = others[0] if len(others) == 1 else schema
    return schema


def _target(schema: Mapping[str, Any], root: object) -> object:
    if not isinstance(reference := schema.get("$ref"), str):
        return None
    for key in reference.split("/")[1:]:
        root = _member(root, key)
    return root


def _choices(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def _member(value: object, key: str) -> object:
    return value.get(key) if isinstance(value, dict) else None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
