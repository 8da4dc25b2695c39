"""Refusing the regular expressions that would take llguidance minutes in mid-text.

Its work at a run of parts that may each be left out, as in `a?b?a?b?`, grows with the square of the
run's length. It does that work only once a text gets there, and cannot be stopped.
"""

import contextlib
import graphlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

_LONGEST_RUN = 2000
_REPEAT = r"[?*+]|\{[\d, ]+\}"
_REGEX_PIECE = re.compile(
    rf"(\()\?(?:[a-zA-Z-]*:|P?<\w+>)?|{_REPEAT}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.S
)
_LARK_PIECE = re.compile(rf'"(?:\\.|[^"\\])*"i?|/(?:\\.|[^/\\])+/[a-z]*|{_REPEAT}|[\w-]+|\S')
_TERMINAL = re.compile(r"^[ \t]*(_?[A-Z][A-Z0-9_-]*)[ \t]*:(.*(?:\n\s*\|.*)*)", re.M)
_MAY_OMIT = re.compile(r"[?*]|\{ *0* *[,}]")


class _Part(NamedTuple):
    run: int = 0  # the longest in it
    is_optional: bool = False


@dataclass
class _Group:
    longest: int = 0
    run: int = 0
    is_optional: bool = False
    has_required: bool = False  # in the branch that is being read

    def end_branch(self) -> _Part:
        self.is_optional |= not self.has_required
        self.run, self.has_required = 0, False
        return _Part(self.longest, self.is_optional)


class OptionalRuns:
    """Adds up the work in all the expressions of one grammar, and raises ValueError at too much."""

    def __init__(self) -> None:
        self._work = 0

    def check_regex(self, regex: str) -> _Part:
        return self._check(found[1] or found[0] for found in _REGEX_PIECE.finditer(regex))

    def check_terminals(self, lark: str) -> None:
        """Each is one expression, into which the terminals that it names are copied."""
        bodies, known = dict(_TERMINAL.findall(lark)), dict[str, _Part]()
        pieces = {name: _LARK_PIECE.findall(body) for name, body in bodies.items()}
        named = {name: bodies.keys() & its for name, its in pieces.items()}
        with contextlib.suppress(graphlib.CycleError):  # which llguidance will name
            for name in graphlib.TopologicalSorter(named).static_order():
                known[name] = self._check(self._lark_parts(pieces[name], known))

    def _lark_parts(self, pieces: list[str], known: Mapping[str, _Part]) -> Iterator[str | _Part]:
        for piece in pieces:
            if piece[0] == "/":
                yield self.check_regex(piece[1:].rpartition("/")[0])
            elif piece in ("[", "]"):
                yield from "(" if piece == "[" else ")?"
            else:
                yield known.get(piece, piece)

    def _check(self, pieces: Iterable[str | _Part]) -> _Part:
        groups, last = [_Group()], None
        for piece in pieces:
            if isinstance(piece, str) and last and piece[0] in "?*+{":
                last = _Part(last.run, last.is_optional or bool(_MAY_OMIT.match(piece)))
                continue
            self._append(groups[-1], last)
            last = None
            if piece == "(":
                groups.append(_Group())
            elif piece == "|":
                groups[-1].end_branch()
            elif piece == ")" and groups[1:]:
                last = groups.pop().end_branch()
            else:
                last = piece if isinstance(piece, _Part) else _Part()
        self._append(groups[-1], last)
        return groups[-1].end_branch()

    def _append(self, group: _Group, part: _Part | None) -> None:
        if part is None:
            return
        length = max(part.run, part.is_optional)
        self._work += group.run * length
        group.longest = max(group.longest, group.run + length)
        group.run = group.run + length if part.is_optional else length
        group.has_required |= not part.is_optional
        if self._work > _LONGEST_RUN**2 // 2:
            raise ValueError(
                f"it has too many optional parts in a row. One run may have {_LONGEST_RUN:,}. "
                "Use a repetition such as (a?b?){9}."
            )
