"""Reading calls that are written in JSON, with the arguments handed on as they come."""

import json
import re
from collections.abc import Container

from inspan.text.replies.scanner import Reading, Scanner, Sink

_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("name", "type", "id")
_SCALAR = re.compile(r"[\w.+-]*")
# No JSON has a `<` outside a string, so there the model has left its brackets open.
_STRUCTURE = re.compile(r'["\[\]{}<]')
_STRING_END = re.compile(r'["\\]')
_ESCAPED_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}


def read_call(scanner: Scanner, names: Container[str] | None = None) -> Reading[bool]:
    """Reads `{"name": …, "arguments": …}`, in any order. If it is no call, nothing is emitted."""
    if not (yield from scanner.take("{")):
        return False
    name, has_arguments = "", False
    early_arguments: list[str] = []
    while key := (yield from _read_key(scanner)):
        if key == "name" and not name:
            name = yield from _read_string(scanner)
            if not name or (names is not None and name not in names):
                return False
            scanner.emit("call", name)
            scanner.emit("arguments", "".join(early_arguments))
        elif key in _ARGUMENT_KEYS and not has_arguments:
            has_arguments = True
            sink = scanner.sink("arguments") if name else early_arguments.append
            yield from read_arguments(scanner, sink)
        elif name or key in _OTHER_KEYS:
            yield from _read_value(scanner, lambda _: None)
        else:
            return False
        yield from scanner.take(",")
    is_closed = yield from scanner.take("}")
    if name and not has_arguments and (is_closed or (yield from scanner.peek())):
        scanner.emit("arguments", "{}")
    return bool(name)


def read_arguments(scanner: Scanner, sink: Sink) -> Reading[None]:
    """An object, or a string that holds one. Anything else counts as no arguments."""
    yield from scanner.skip_space()
    first = yield from scanner.peek()
    if first == "{":
        yield from _read_value(scanner, sink)
    elif first:
        inner = yield from _read_string(scanner)
        sink(inner if inner.startswith("{") else "{}")


def _read_key(scanner: Scanner) -> Reading[str]:
    yield from scanner.skip_space()
    if (yield from scanner.peek()) != '"':
        return ""
    key = yield from _read_string(scanner)
    return key if (yield from scanner.take(":")) else ""


def _read_string(scanner: Scanner) -> Reading[str]:
    """The next value if it is a string, or else nothing."""
    pieces: list[str] = []
    yield from _read_value(scanner, pieces.append)
    try:
        value = json.loads("".join(pieces))
    except (ValueError, RecursionError):
        return ""
    return value.encode(errors="replace").decode() if isinstance(value, str) else ""


def _read_value(scanner: Scanner, sink: Sink) -> Reading[None]:
    yield from scanner.skip_space()
    if (yield from scanner.peek()) not in ('"', "{", "["):
        sink((yield from scanner.run(_SCALAR)))
        return
    depth = 0
    while (sign := (yield from _pass_on_until(scanner, _STRUCTURE, sink))) not in ("", "<"):
        sink(scanner.advance(scanner.position + 1))
        if sign == '"':
            yield from _read_rest_of_string(scanner, sink)
        else:
            depth += 1 if sign in "{[" else -1
        if depth == 0:
            return


def _read_rest_of_string(scanner: Scanner, sink: Sink) -> Reading[None]:
    def escaped(piece: str) -> None:
        sink(piece.translate(_ESCAPED_CONTROLS))  # models put real line breaks in strings

    while sign := (yield from _pass_on_until(scanner, _STRING_END, escaped)):
        sink(scanner.advance(scanner.position + 1))
        if sign == '"':
            return
        if (yield from scanner.peek()):
            sink(scanner.advance(scanner.position + 1))


def _pass_on_until(scanner: Scanner, signs: re.Pattern[str], sink: Sink) -> Reading[str]:
    """Stops before the next of the signs, and returns it."""
    while not (match := signs.search(scanner.text, scanner.position)):
        sink(scanner.advance(len(scanner.text)))
        if scanner.has_ended:
            return ""
        yield
    sink(scanner.advance(match.start()))
    return match[0]
