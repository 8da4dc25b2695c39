"""Arguments between tags, whose bare values take the schema's types."""

import ast
import contextlib
import json
import re

import msgspec

from inspan.text.replies.lark import Lark, either
from inspan.text.replies.layout import Pairs, take_picture, word_before
from inspan.text.replies.members import Member, fits, in_order, members_of, part_of, types_of
from inspan.text.replies.scanner import Reading, Scanner
from inspan.text.tools import Tool

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the templates write them
_JSON_STRING = re.compile(r'"(?:\\.|[^"\\])*(")?')
_DEEPEST_VALUE = 32


class Tags(Pairs):
    """A picture has `$key` and `$value` in it. Some formats have a second one for strings."""

    def __init__(self, picture: str, of_string: str = "") -> None:
        self.pictures = (of_string, picture) if of_string else (picture,)
        self._lead = picture.partition("$key")[0]

    def begin(self, scanner: Scanner) -> Reading[bool]:
        return bool((yield from self._read_key(scanner))[0])

    def read(self, scanner: Scanner, tool: Tool | None, tail: str) -> Reading[None]:
        root = tool.parameters if tool else {}
        scanner.emit("arguments", "{")
        separator = ""
        while True:
            key, picture = yield from self._read_key(scanner)
            if not key:
                break
            scanner.emit("arguments", f"{separator}{_json(key)}: ")
            separator, schema = ", ", part_of(root, root, key)
            types = types_of(schema, root)
            if picture != self.pictures[-1] and (not types or "string" in types):
                types = {"string"}
            ends = self._ends(picture.replace("$key", key), tail)
            if types == {"string"}:
                end = yield from read_bare_string(scanner, ends)
            else:
                text, end = yield from self._collect(scanner, ends, tool, types)
                scanner.emit("arguments", _json(self._value(text, schema, root)) if end else "")
            if not end:
                return  # cut short, which the open object shows
            if not end.endswith(ends[0]):
                scanner.position -= len(end)
        scanner.emit("arguments", "}")

    def grammar(self, lark: Lark, tool: Tool, tail: str) -> str | None:
        members = members_of(tool)
        if members is None or any(map(_needs_quotes, members)):
            return None
        return in_order(lark, members, [self._pair(lark, one, tail) for one in members], "")

    def _pair(self, lark: Lark, member: Member, tail: str) -> str:
        of_string, other = (self.pictures[i].replace("$key", member.key) for i in (0, -1))
        before, _, after = other.partition("$value")
        if member.bare is None:
            return f"{lark.text(before)} {member.json} {lark.text(after)}"
        pairs = [f'{lark.text(before)} "null" {lark.text(after)}'] * ("null" in member.types)
        if member.types != {"null"}:
            before, _, after = of_string.partition("$value")
            bare = lark.bare_text(member.bare, self._ends(of_string, tail), after)
            pairs.append(f"{lark.text(before)} {bare}")
        return either(pairs)

    def _read_key(self, scanner: Scanner) -> Reading[tuple[str, str]]:
        """Returns it, and the picture that the text follows."""
        start = scanner.position
        if (yield from take_picture(scanner, self._lead)):
            middles = [p.partition("$key")[2].partition("$value")[0] for p in self.pictures]
            key = (yield from scanner.run(word_before(middles[0]))).strip()
            for picture, middle in zip(self.pictures, middles, strict=True):
                if key and key[0] != "/" and (yield from take_picture(scanner, middle)):
                    if middle.endswith("\n"):  # one is layout. Any other space is the value's
                        yield from scanner.take("\n", after_space=False)
                    return key, picture
        scanner.position = start
        return "", ""

    def _ends(self, picture: str, tail: str) -> tuple[str, ...]:
        """The closing tag comes first. The last two are for a model that forgets it."""
        end = picture.partition("$value")[2].rstrip()
        if not end.startswith("\n"):
            return (end,)
        return (end[1:], end, f"\n{self._lead}", *(f"\n{word}" for word in tail.split()[:1]))

    def _collect(
        self, scanner: Scanner, ends: tuple[str, ...], tool: Tool | None, types: set[str]
    ) -> Reading[tuple[str, str]]:
        """A strict tool's JSON is known to be sound, so a tag inside its strings is text."""
        text, end = yield from scanner.collect(*ends)
        is_json = tool and tool.is_strict and types and "string" not in types
        while is_json and end and _JSON_STRING.findall(text)[-1:] == [""]:
            more, next_end = yield from scanner.collect(*ends)
            text, end = text + end + more, next_end
        return text, end

    def _value(self, text: str, schema: object, root: object) -> object:
        value, types = _parsed(text), types_of(schema, root)
        is_other = not isinstance(value, str) and fits(value, types)
        return value if is_other or "string" not in types else text


class NestedTags(Tags):
    """`<key>value</key>` at every depth, with `<item>` in arrays, and a mark before each tag."""

    def __init__(self, mark: str) -> None:
        super().__init__(f"{mark}<$key>$value{mark}</$key>")
        self._tag = re.compile(rf"{re.escape(mark)}<(/?)([^<>]*)>")

    def _collect(
        self, scanner: Scanner, ends: tuple[str, ...], tool: Tool | None, types: set[str]
    ) -> Reading[tuple[str, str]]:
        text, end = yield from scanner.collect(*ends)
        while end and text.count(end.replace("</", "<", 1)) > text.count(end):
            more, next_end = yield from scanner.collect(*ends)
            text, end = text + end + more, next_end
        return text, end

    def _value(self, text: str, schema: object, root: object) -> object:
        members: list[tuple[str, object]] = []
        types, depth, start = types_of(schema, root), 0, 0
        for tag in self._tag.finditer(text):
            depth += -1 if tag[1] else 1
            if depth > _DEEPEST_VALUE:
                return text
            if depth == 1 and not tag[1]:
                start = tag.end()
            elif depth == 0 and tag[1]:
                inner = part_of(schema, root, tag[2]) or part_of(schema, root, None)
                members.append((tag[2], self._value(text[start : tag.start()], inner, root)))
        if not members and (text or not types & {"array", "object"}):
            return super()._value(text, schema, root)
        is_array = "object" not in types and all(key == "item" for key, _ in members)
        return [value for _, value in members] if is_array else dict(members)


def read_bare_string(scanner: Scanner, ends: tuple[str, ...]) -> Reading[str]:
    """Emits a JSON string while it comes, and returns the end that it found."""
    scanner.emit("arguments", '"')
    end = yield from scanner.until(ends, lambda text: scanner.emit("arguments", _json(text)[1:-1]))
    scanner.emit("arguments", '"' if end else "")
    return end


def _needs_quotes(member: Member) -> bool:
    """Only JSON can hold a string to a pattern, or tell it from a value of another type."""
    return member.bare is None and (not member.types or "string" in member.types)


def _parsed(text: str) -> object:
    """JSON, or a list or a dict as Python prints it. Anything else is text."""
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(_PYTHON_WORDS.get(text.strip(), text))
    if text.lstrip().startswith(("[", "{")):
        with contextlib.suppress(Exception):  # of half a dozen types
            return msgspec.json.decode(msgspec.json.encode(ast.literal_eval(text.strip())))
    return text


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
