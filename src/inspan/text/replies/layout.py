"""One way to write calls, given as a picture of it. The picture yields a reader and a grammar."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from inspan.text.replies.json_calls import read_arguments, read_call
from inspan.text.replies.lark import Lark, arguments_of, either
from inspan.text.replies.scanner import Reading, Scanner
from inspan.text.tools import Tool, Tools

ATOM = re.compile(r"<[^<>\s]*>|\w+|\S")  # a model may put space between these, or leave it out
_CHUNK = re.compile(r"<[^<>]*>|[^<\s]+|<")
_OPENER = re.compile(r"<[^<>$]*>|\[[A-Z_]+\]|[^\n$]*")
_SLOT = re.compile(r"(\$name|\$id)")
_JSON_CALL = re.compile(
    r'\{("type": "function", )?"name": "\$name", "(arguments|parameters)": \$arguments[^}]*\}'
)
_MOST_PAIRS = 1500  # in all tools. A grammar for each takes longer to compile than JSON's
_STRAY_BRACKETS = re.compile(r"[\s}\]]*")


class Pairs(ABC):
    """Arguments that are written one by one, and not as a JSON object."""

    pictures: tuple[str, ...]

    @abstractmethod
    def begin(self, scanner: Scanner) -> Reading[bool]:
        """Whether one comes next. It may move the cursor."""

    @abstractmethod
    def read(self, scanner: Scanner, tool: Tool | None, tail: str) -> Reading[None]:
        """Emits them as a JSON object. `tail` is what should follow them."""

    @abstractmethod
    def grammar(self, lark: Lark, tool: Tool, tail: str) -> str | None:
        """None if the schema can be enforced only on JSON."""


@dataclass(frozen=True)
class Layout:
    """`call` has `$name` and then `$arguments` in it, and perhaps `$id`."""

    call: str
    pairs: Pairs | None = None
    opening: str = ""
    between: str | None = ""  # None if a turn has only one call
    closing: str = ""
    needs: str = ""  # a token without which a model is never made to write this

    @functools.cached_property
    def head(self) -> str:
        return self.call.partition("$arguments")[0]

    @functools.cached_property
    def tail(self) -> str:
        return self.call.partition("$arguments")[2]

    @functools.cached_property
    def opener(self) -> str:
        """The marker with which calls begin."""
        return str(_OPENER.findall((self.opening + self.head).lstrip())[0]).rstrip()

    @property
    def pictures(self) -> tuple[str, ...]:
        own = (self.opening, self.call, self.between or "", self.closing)
        return (*own, *(self.pairs.pictures if self.pairs else ()))

    def read(self, scanner: Scanner, tools: Tools, offered_only: bool) -> Reading[bool]:
        """If no call comes next, nothing is emitted and the cursor stays."""
        start, count = scanner.position, 0
        if (yield from take_picture(scanner, self.opening)):
            while (yield from self._read_call(scanner, tools, offered_only)):
                start, count = scanner.position, count + 1
                yield from scanner.take(",", ";")
                yield from _take_what_is_there(scanner, self.between or "")
        scanner.position = start
        if count:
            yield from _take_what_is_there(scanner, self.closing)
        return count > 0

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool, after: str = "") -> str:
        """One call or more, from the end of the text `after`."""
        listed = (tool.parameters.get("properties") for tool in tools)
        is_small = sum(len(one) for one in listed if isinstance(one, dict)) <= _MOST_PAIRS
        tail = lark.text(self.tail)
        rests = [f"{self._arguments(lark, tool, is_small)} {tail}" for tool in tools]

        def calls(before: str) -> str:
            heads = (lark.text(before, name=tool.name) for tool in tools)
            return either(f"{head} {rest}" for head, rest in zip(heads, rests, strict=True))

        start = self.opening + self.head
        opener = after or self.opener
        before, _, rest = start.partition(opener)
        lead = "" if after else lark.text(before + opener)
        if opener[-1] in ">]":  # the token that ends a marker may have brought its space along
            space = rest[: len(rest) - len(rest.lstrip())] or " "
            first = f"{lead} ({lark.text(space)})? {calls(rest.lstrip())}"
        else:
            first = calls(rest if after else start)
        if not several or self.between is None:
            return f"{first} {lark.text(self.closing)}"
        closing = lark.text(self.closing) or '"\\n"?'
        return f"{first} {calls(self.between + self.head)}* {closing}"

    def _arguments(self, lark: Lark, tool: Tool, is_small: bool) -> str:
        pairs = self.pairs.grammar(lark, tool, self.tail) if self.pairs and is_small else None
        return lark.rule(arguments_of(tool) if pairs is None else pairs or '""')

    def _read_call(self, scanner: Scanner, tools: Tools, offered_only: bool) -> Reading[bool]:
        if whole := _JSON_CALL.search(self.call):  # whose members may come in any order
            before, tail = self.call[: whole.start()], self.call[whole.end() :]
            if not (yield from take_picture(scanner, before)):
                return False
            if not (yield from read_call(scanner, tools if offered_only else None)):
                return False
            is_json = True
        else:
            name, tail = (yield from self._read_head(scanner)), self.tail
            if not name or (offered_only and name not in tools):
                return False
            is_json = yield from scanner.sees(scanner.take("{"))
            if not (is_json or (yield from self._sees_the_rest(scanner))):
                return False
            scanner.emit("call", name)
            if is_json or not self.pairs:
                yield from self._read_json(scanner, is_json)
            else:
                yield from self.pairs.read(scanner, tools.get(name), tail)
        if is_json:
            yield from scanner.run(_STRAY_BRACKETS)
        yield from _take_what_is_there(scanner, tail)
        return True

    def _read_head(self, scanner: Scanner) -> Reading[str]:
        """Returns the name."""
        first, *rest = _SLOT.split(self.head)
        name = ""
        if not (yield from take_picture(scanner, first)):
            return ""
        for slot, following in zip(rest[::2], rest[1::2], strict=True):
            yield from scanner.skip_space()
            word = yield from scanner.run(word_before(following))
            name = word.strip() if slot == "$name" else name
            if not (yield from take_picture(scanner, following)):
                return ""
        return name

    def _sees_the_rest(self, scanner: Scanner) -> Reading[bool]:
        """Words after an opener are no call, unless a marker ends them or arguments follow."""
        if self.head.rstrip().endswith((">", "]")):
            return True
        if self.pairs and (yield from scanner.sees(self.pairs.begin(scanner))):
            return True
        return bool(self.tail) and (yield from scanner.sees(take_picture(scanner, self.tail)))

    def _read_json(self, scanner: Scanner, has_object: bool) -> Reading[None]:
        if has_object or (yield from scanner.sees(scanner.take('"'))):
            yield from read_arguments(scanner, scanner.sink("arguments"))
        elif (yield from scanner.peek()):
            scanner.emit("arguments", "{}")


def take_picture(scanner: Scanner, picture: str) -> Reading[bool]:
    """Takes all of the text, however it is spaced, or none of it."""
    start = scanner.position
    for atom in ATOM.findall(picture):
        if not (yield from scanner.take(atom)):
            scanner.position = start
            return False
    return True


@functools.cache
def word_before(picture: str) -> re.Pattern[str]:
    """What a name or a key may consist of, if that text comes after it."""
    sign = "" if picture[:1].isalnum() else re.escape(picture[:1])
    return re.compile(rf'[^\n<>\[\]{{}}()"{sign}]*')


def _take_what_is_there(scanner: Scanner, picture: str) -> Reading[None]:
    """Models forget closing markers."""
    for chunk in _CHUNK.findall(picture):
        yield from scanner.take(chunk)
