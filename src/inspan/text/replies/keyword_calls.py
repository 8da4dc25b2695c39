"""Arguments as in a programming language, `a='x', b=[1]`, turned into JSON as they come."""

import json
import re

from inspan.text.replies.lark import Lark, either
from inspan.text.replies.layout import Pairs
from inspan.text.replies.members import Member, in_order, members_of
from inspan.text.replies.scanner import Reading, Scanner
from inspan.text.replies.xml_calls import read_bare_string
from inspan.text.tools import Tool

_WORD = re.compile(r"""[^\s,:=()\[\]{}<'"]*""")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "none": "null", "null": "null"}
_BRACKETS = {"[": "[]", "(": "[]", "{": "{}"}
_QUOTES = ('"""', "'''", '"', "'")
_AFTER_A_VALUE = (",", ":", ")", "]", "}")
_ESCAPES = {"'": "'", "\n": ""} | {letter: f"\\{letter}" for letter in '"\\/bfnrt'}
_DIGITS_OF_ESCAPE = {"x": 2, "u": 4, "U": 8}


class Keywords(Pairs):
    """`quote` is a marker for both ends of a string, between which nothing is escaped."""

    def __init__(self, sign: str, between: str, quote: str = "", is_sorted: bool = False) -> None:
        self.pictures = (quote,)
        self._sign, self._between, self._quote, self._is_sorted = sign, between, quote, is_sorted

    def begin(self, scanner: Scanner) -> Reading[bool]:
        yield from scanner.skip_space()
        if (yield from scanner.run(_WORD)):
            return bool((yield from scanner.take(self._sign)))
        return bool((yield from scanner.take(*filter(None, (self._quote, '"')))))

    def read(self, scanner: Scanner, tool: Tool | None, tail: str) -> Reading[None]:
        emit = scanner.sink("arguments")
        emit("{")
        closers, comma = ["}"], ""
        while closers:
            yield from scanner.skip_space()
            if not (sign := (yield from scanner.peek())):
                return  # cut short, which the open object shows
            if (yield from scanner.take(",")):
                comma = ", "
                continue
            is_bare = self._quote and (yield from scanner.take(self._quote))
            if sign in ")]}<" and not is_bare:  # a marker ends whatever the model left open
                emit(closers.pop())
                scanner.position += bool(closers) and sign != "<"
                comma = ""
                continue
            emit(comma)
            comma = ""
            if is_bare:
                yield from read_bare_string(scanner, (self._quote,))
            elif quote := (yield from scanner.take(*_QUOTES)):
                yield from _read_string(scanner, quote)
            elif bracket := (yield from scanner.take(*_BRACKETS)):
                emit(_BRACKETS[bracket][0])
                closers.append(_BRACKETS[bracket][1])
            elif (yield from scanner.take(":", "=")):
                emit(": ")
            else:
                emit((yield from _read_word(scanner)))

    def grammar(self, lark: Lark, tool: Tool, tail: str) -> str | None:
        members = members_of(tool)
        if members is None:
            return None
        if self._is_sorted:
            members.sort(key=lambda member: member.key.lower())
        pairs = [f"{lark.text(m.key + self._sign)} {self._value(lark, m)}" for m in members]
        return in_order(lark, members, pairs, self._between)

    def _value(self, lark: Lark, member: Member) -> str:
        if not self._quote or member.bare is None or member.types == {"null"}:
            return member.json
        bare = lark.bare_text(member.bare, (self._quote,), self._quote)
        return either([f"{lark.text(self._quote)} {bare}", *['"null"'] * ("null" in member.types)])


def _read_word(scanner: Scanner) -> Reading[str]:
    word = yield from scanner.run(_WORD)
    if not (yield from scanner.sees(scanner.take(":", "="))):
        if _NUMBER.fullmatch(word):
            return word
        if word.lower() in _CONSTANTS:
            return _CONSTANTS[word.lower()]
    return json.dumps(word, ensure_ascii=False)


def _read_string(scanner: Scanner, quote: str) -> Reading[None]:
    """Some templates escape nothing, so a quote ends a string only where a value can end."""

    def emit_text(text: str) -> None:
        scanner.emit("arguments", json.dumps(text, ensure_ascii=False)[1:-1])

    scanner.emit("arguments", '"')
    while sign := (yield from scanner.until((quote, "\\"), emit_text)):
        if sign == "\\":
            scanner.emit("arguments", (yield from _read_escape(scanner)))
        elif (yield from scanner.sees(scanner.take(*_AFTER_A_VALUE))) or not (
            yield from scanner.peek()
        ):
            scanner.emit("arguments", '"')
            return
        else:
            emit_text(quote)


def _read_escape(scanner: Scanner) -> Reading[str]:
    """As JSON spells it. The backslash of one that Python does not know stays."""
    start = scanner.position
    if letter := (yield from scanner.take(*_ESCAPES, after_space=False)):
        return _ESCAPES[letter]
    if letter := (yield from scanner.take(*_DIGITS_OF_ESCAPE, after_space=False)):
        digits = ""
        for _ in range(_DIGITS_OF_ESCAPE[letter]):
            digits += yield from scanner.take(*"0123456789abcdefABCDEF", after_space=False)
        if len(digits) == _DIGITS_OF_ESCAPE[letter] and int(digits, 16) <= 0x10FFFF:
            return json.dumps(chr(int(digits, 16)))[1:-1]
    scanner.position = start
    return "\\\\"
