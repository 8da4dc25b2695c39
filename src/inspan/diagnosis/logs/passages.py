"""A log, cut into passages that can be searched however it was pasted.

Patterns are matched against squeezed text: lower case, with no white space, quotes, colours or
characters beyond ASCII. Wrapped lines and the quoting of Markdown or JSON then change nothing.
"""

import bisect
import functools
import gzip
import io
import itertools
import json
import re
import string
from collections.abc import Iterator

_PASSAGE_CHARACTERS = 1 << 16
_OVERLAP = 1 << 10  # more than any message that is looked for
_QUOTE_CHARACTERS = 240
_MARGINS = range(60, 241)
_OWN_LINE = re.compile(r"^[\w.]*Error: |Traceback|(?:INFO|WARNING|ERROR|DEBUG)[ :]")
_GZIP = b"\x1f\x8b"
# ELF, zip, xz and zstd. A library holds every message that it can print.
_NOT_TEXT = (b"\x7fELF", b"PK\x03\x04", b"\xfd7zX", b"\x28\xb5\x2f\xfd")
# The escape character, as terminals, JSON, syslog, `cat -v`, `less` and web forms write it.
_ESCAPE = re.compile(r"(?:\x1b|\\u001b|\\x1b|#033|\^\[|ESC|\ufffd|\u241b)\[[0-9;?]{0,20}[A-Za-z]")
_ESCAPE_HINTS = ("\x1b", "\\u001b", "\\x1b", "#033", "^[", "ESC[", "\ufffd", "\u241b")
_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_IGNORED = bytes(range(0x21)).replace(b"\n", b"") + b"'\"`\\*"


def squeeze(text: str) -> bytes:
    """Line ends are kept."""
    return text.encode("ascii", "ignore").translate(_LOWER, _IGNORED)


class Passage:
    """Begins with the end of the one before, so that no message falls between two."""

    def __init__(self, seen: str, new: str, first_line: int, offset: int) -> None:
        seen, new = _without_colours(seen), _without_colours(new)
        self._text = seen + new
        self._lined = squeeze(self._text)
        self.squeezed = self._lined.replace(b"\n", b"")
        self.new_from = len(squeeze(seen).replace(b"\n", b""))
        self.first_line = first_line
        self.offset = offset - self.new_from  # of `squeezed`, within the whole squeezed log

    def row_at(self, position: int) -> int:
        return bisect.bisect_right(self._row_starts, position) - 1

    def span(self, row: int) -> tuple[int, int]:
        return self._row_starts[row], self._row_starts[row + 1]

    def lines(self) -> Iterator[tuple[int, int, str]]:
        """Each one's number, its position in the squeezed log, and its text."""
        for row, text in enumerate(self._rows):
            yield self.first_line + row, self.offset + self._row_starts[row], text

    def unwrapped(self, row: int) -> int:
        """The row on which this one's line began, before a terminal or a mailer wrapped it."""
        while row - 1 in self._wrapped_rows:
            row -= 1
        return row

    def quote(self, row: int, position: int) -> str:
        """The line, or if it is long, the part around a position in `squeezed`."""
        if row >= len(self._rows):
            return ""
        line = " ".join(self._rows[row].split())
        if len(line) <= _QUOTE_CHARACTERS:
            return line
        within = position - self.span(row)[0]
        near = bisect.bisect(range(len(line)), within, key=lambda end: len(squeeze(line[:end])))
        begin = max(0, min(near - _QUOTE_CHARACTERS // 3, len(line) - _QUOTE_CHARACTERS))
        before, after = "..." * (begin > 0), "..." * (begin + _QUOTE_CHARACTERS < len(line))
        return before + line[begin : begin + _QUOTE_CHARACTERS] + after

    @functools.cached_property
    def _row_starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self._lined.split(b"\n")))]

    @functools.cached_property
    def _wrapped_rows(self) -> set[int]:
        """Those that had no room for the next word, if the text has a margin at all."""
        width = max(map(len, self._rows))
        if width not in _MARGINS:
            return set()
        full = {
            row
            for row, (text, following) in enumerate(itertools.pairwise(self._rows))
            if len(text) + len(following.partition(" ")[0]) >= width
            and not _OWN_LINE.search(following)
        }
        return full if len(full) >= max(3, len(self._rows) // 5) else set()

    @functools.cached_property
    def _rows(self) -> list[str]:
        return self._text.split("\n")


def decoded(file: io.BufferedReader) -> Iterator[str]:
    """The file's text in pieces. An archive that is cut short gives what it has."""
    stream: io.BufferedReader | gzip.GzipFile = file
    if file.peek(2).startswith(_GZIP):
        stream = gzip.GzipFile(fileobj=file)
    opening = stream.peek(4)[:4]
    if opening.startswith(_NOT_TEXT):
        raise OSError("it is a program, or an archive other than gzip")
    # A log that was cut back while its writer had it open begins with zeros.
    encoding = json.detect_encoding(opening) if any(opening) else "utf-8"
    text = io.TextIOWrapper(stream, encoding, errors="replace", newline="")
    pieces: list[str] = []
    try:
        while piece := text.read(_OVERLAP):  # in small reads, as a failed one loses its text
            pieces.append(piece)
            if len(pieces) * _OVERLAP >= _PASSAGE_CHARACTERS:
                yield "".join(pieces)
                pieces = []
    except EOFError:
        pass
    yield "".join(pieces)


def passages(pieces: Iterator[str]) -> Iterator[Passage]:
    seen, line, offset = "", 1, 0
    line_end = ""
    for piece in pieces:
        # A progress bar's returns start no line, unless the file has no other line ends.
        line_end = line_end or ("\r" if "\r" in piece and "\n" not in piece else "\n")
        new = piece.replace(line_end, "\n")
        passage = Passage(seen, new, line - seen.count("\n"), offset)
        yield passage
        offset = passage.offset + len(passage.squeezed)
        line += new.count("\n")
        seen = (seen + new)[-_OVERLAP:]


def _without_colours(text: str) -> str:
    return _ESCAPE.sub("", text) if any(hint in text for hint in _ESCAPE_HINTS) else text
