"""One pass over a log that notes where each pattern occurs, in bounded memory."""

import functools
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import re2

from inspan.diagnosis.logs.passages import Passage

_KEPT = 100  # hits of a pattern, from each end of the log
_LATEST_PASSAGES = 2  # where the last hits are looked for, once the log has ended
_PREFIX_BYTES = 8000  # how far back a line is read for its level
_AUTOMATON_BYTES = 64 << 20
# What users send to a server can be anything, error messages included.
USERS_TEXT = re.compile(rb"receivedrequest|generatedresponse|receive:obj=|finish:obj=|prompt[:=]")
# The level in a Python logger's prefix, or a warning's class. NCCL logs its errors as WARN.
_LEVEL = re.compile(
    rb"(?P<error>error\d\d-\d\d|ncclwarn|traceback\(most)|ncclinfo|\[w\d*[:\w.]+cpp"
    rb"|(?:warning|debug|info)(?:\d\d-\d\d|[:\]\[|-]|\w{1,30}\.py:)"
    rb"|ignor(?:e|ing)import|notusing"
    # These are only remarks, though their lines have no level, or that of an error.
    rb"|errorretrievingsafetensors|failedtoimporttritonkernels|withcudacapability"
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
        self._hits: dict[str, list[Hit]] = {pattern: [] for pattern in patterns}
        latest = {pattern: deque[Passage](maxlen=_LATEST_PASSAGES) for pattern in patterns}
        any_of = _automaton(patterns)
        for passage in passages:
            for pattern in (patterns[index] for index in any_of.Match(passage.squeezed) or ()):
                hits = self._hits[pattern]
                hits += islice(_hits_in(passage, pattern), _KEPT - len(hits))
                if len(hits) == _KEPT:
                    latest[pattern].append(passage)
        for pattern, its_latest in latest.items():
            hits = self._hits[pattern]
            from_end = (_hits_in(each, pattern, backwards=True) for each in reversed(its_latest))
            last = list(islice(chain.from_iterable(from_end), _KEPT))
            hits += [hit for hit in reversed(last) if hit.position > hits[-1].position]

    def hits(self, pattern: str) -> Sequence[Hit]:
        """In order. Of a pattern that is frequent, only the first and the last."""
        return self._hits[pattern]


def matches(pattern: str, squeezed: bytes) -> bool:
    return _expression(pattern).search(squeezed) is not None


def _hits_in(passage: Passage, pattern: str, backwards: bool = False) -> Iterator[Hit]:
    expression = _expression(pattern)
    matches = expression.finditer(passage.squeezed)
    for match in reversed(list(matches)) if backwards else matches:
        if match.end() > passage.new_from and (hit := _hit(expression, match, passage)):
            yield hit


def _hit(expression: Any, match: Any, passage: Passage) -> Hit | None:
    position = match.start()
    row = passage.row_at(position)
    _, end = passage.span(row)
    line_start, _ = passage.span(passage.unwrapped(row))
    before = passage.squeezed[max(line_start, position - _PREFIX_BYTES) : position]
    if USERS_TEXT.search(before):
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
