"""Reading Qwen's `<function=…><parameter=…>` calls, whose bare values take the schema's types."""

import json
import re
from typing import Any

import msgspec

from inspan.text.replies.scanner import Reading, Scanner
from inspan.text.tools import Tools

FUNCTION = "<function="
_PARAMETER = "<parameter="
_NAME = re.compile(r"[^<>\n]*")
# The last two are for a model that forgets to close a parameter.
_VALUE_ENDS = ("\n</parameter>", "</parameter>", f"\n{_PARAMETER}", "\n</function>")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the templates write them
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


def read_function(scanner: Scanner, tools: Tools) -> Reading[bool]:
    """Starts after `<function=`. If no name follows, nothing is emitted."""
    name = yield from _read_name(scanner)
    if not name:
        return False
    schema = tools[name].parameters if name in tools else {}
    scanner.emit("call", name)
    scanner.emit("arguments", "{")
    separator = ""
    while (yield from scanner.take(_PARAMETER)) and (key := (yield from _read_name(scanner))):
        scanner.emit("arguments", f"{separator}{_json(key)}: ")
        separator = ", "
        types = _types(_member(_member(schema, "properties"), key), schema)
        if not (yield from _read_value(scanner, types)):
            return True  # cut short, which the open object shows
    yield from scanner.take("</function>")
    scanner.emit("arguments", "}")
    return True


def _read_name(scanner: Scanner) -> Reading[str]:
    name = yield from scanner.run(_NAME)
    return name.strip() if (yield from scanner.take(">", after_space=False)) else ""


def _read_value(scanner: Scanner, types: set[str]) -> Reading[bool]:
    """One line break on each side is layout. Any other space belongs to the value."""
    yield from scanner.take("\n", after_space=False)
    if types == {"string"}:
        scanner.emit("arguments", '"')
        end = yield from scanner.until(
            _VALUE_ENDS, lambda piece: scanner.emit("arguments", _json(piece)[1:-1])
        )
        scanner.emit("arguments", '"' if end else "")
    else:
        text, end = yield from scanner.collect(*_VALUE_ENDS)
        scanner.emit("arguments", _json(_typed(text, types)) if end else "")
    if not end.endswith("</parameter>"):
        scanner.position -= len(end)
    return bool(end)


def _typed(text: str, types: set[str]) -> object:
    try:
        value = msgspec.json.decode(_PYTHON_WORDS.get(text.strip(), text))
    except (msgspec.DecodeError, RecursionError):
        return text
    fits = not isinstance(value, str) and types & _TYPES_OF_VALUES[type(value)]
    return value if fits or "string" not in types else text


def _types(schema: object, root: object, depth: int = 0) -> set[str]:
    if not isinstance(schema, dict) or depth > _DEEPEST_SCHEMA:
        return set()
    types = {name for name in _listed(schema.get("type")) if isinstance(name, str)}
    for value in _listed(schema.get("enum")):
        types |= _TYPES_OF_VALUES[type(value)]
    branches = [one for key in ("anyOf", "oneOf", "allOf") for one in _listed(schema.get(key))]
    if isinstance(reference := schema.get("$ref"), str):
        target = root
        for key in reference.split("/")[1:]:
            target = _member(target, key)
        branches.append(target)
    return types.union(*(_types(branch, root, depth + 1) for branch in branches))


def _member(value: object, key: str) -> object:
    return value.get(key) if isinstance(value, dict) else None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
