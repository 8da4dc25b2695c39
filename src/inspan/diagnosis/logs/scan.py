"""One pass over a log that notes where each pattern occurs, in bounded memory."""

import functools
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import re2

from inspan.diagnosis.logs.passages import Passage

_KEPT = 100  # hits of a pattern, from each end of the log
_THOROUGH_TRIES = 2000  # after so many, a pattern is tried once a passage
_PREFIX_BYTES = 8000  # how far back a line is read for its level
_AUTOMATON_BYTES = 64 << 20
# What users send to a server can be anything, error messages included.
_USERS_TEXT = re.compile(rb"receivedrequest|generatedresponse|receive:obj=|finish:obj=|prompt[:=]")
# The level in a Python logger's prefix, or a warning's class. NCCL logs its errors as WARN.
_LEVEL = re.compile(
    rb"(?P<error>error\d\d-\d\d|ncclwarn|traceback\(most)|ncclinfo|\[w\d*[:\w.]+cpp"
    rb"|(?:warning|debug|info)(?:\d\d-\d\d|[:\]\[|-]|\w{1,30}\.py:)"
    rb"|ignor(?:e|ing)import|notusing"
)


@dataclass(frozen=True)
class Hit:
    position: int  # in the squeezed log
    line: int
    text: str
    next_text: str
    groups: tuple[str, ...]
    is_warning: bool


class Log:
    """Patterns are RE2 expressions over squeezed text, in which spaces are only for the reader."""

    def __init__(self, patterns: tuple[str, ...], passages: Iterator[Passage]) -> None:
        self._first: dict[str, list[Hit]] = {pattern: [] for pattern in patterns}
        self._last: dict[str, deque[Hit]] = {pattern: deque(maxlen=_KEPT) for pattern in patterns}
        self._tries: Counter[str] = Counter()
        self.length = 0
        any_of = _automaton(patterns)
        for passage in passages:
            for index in any_of.Match(passage.squeezed) or ():
                self._note(patterns[index], passage)
            self.length = passage.offset + len(passage.squeezed)

    def hits(self, pattern: str) -> Sequence[Hit]:
        return [*self._first[pattern], *self._last[pattern]]

    def _note(self, pattern: str, passage: Passage) -> None:
        expression = _expression(pattern)
        for match in expression.finditer(passage.squeezed):
            if match.end() <= passage.new_from:
                continue
            if hit := _hit(expression, match, passage):
                kept = self._first if len(self._first[pattern]) < _KEPT else self._last
                kept[pattern].append(hit)
            self._tries[pattern] += 1
            if self._tries[pattern] > _THOROUGH_TRIES and (hit or self._first[pattern]):
                return


def _hit(expression: Any, match: Any, passage: Passage) -> Hit | None:
    position = match.start()
    row = passage.row_at(position)
    _, end = passage.span(row)
    line_start, _ = passage.span(passage.unwrapped(row))
    before = passage.squeezed[max(line_start, position - _PREFIX_BYTES) : position]
    if _USERS_TEXT.search(before):
        return None
    text = passage.quote(row, position)
    next_text = passage.quote(row + 1, end)
    if match.end() > end:
        # Either the message is wrapped, or a number has run on into the next line's date.
        if within_line := expression.match(passage.squeezed[position:end]):
            match = within_line
        else:
            text = f"{text} {next_text}"
    groups = tuple(group.decode() for group in match.groups() if group is not None)
    levels = _LEVEL.findall(before)  # a paste may have lost its line ends, so the last one counts
    is_warning = bool(levels) and not levels[-1]
    line = passage.first_line + row
    return Hit(passage.offset + position, line, text, next_text, groups, is_warning)


@functools.cache
def _automaton(patterns: tuple[str, ...]) -> Any:
    options = _options()
    options.max_mem = _AUTOMATON_BYTES
    any_of = re2.Set.SearchSet(options)
    for pattern in patterns:
        any_of.Add(_source(pattern))
    any_of.Compile()
    return any_of


@functools.cache
def _expression(pattern: str) -> Any:
    return re2.compile(_source(pattern), _options())


def _source(pattern: str) -> bytes:
    return pattern.replace(" ", "").encode()


def _options() -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    return options
