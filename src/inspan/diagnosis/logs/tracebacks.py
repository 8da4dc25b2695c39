"""The exceptions in a log, each with its own process's frames, however lines interleave."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from inspan.diagnosis.logs.passages import Passage
from inspan.diagnosis.logs.scan import USERS_TEXT, Hit, matches

_PASSAGES_KEPT = 4  # of those with a traceback, from each end of the log
_HAS_ERROR = r"traceback|error|exception|\.py, line"
_ROW_CHARACTERS = 2000
_FRAMES_KEPT = 200
_KIND = (
    r"(?:[A-Z]\w{0,60})?(?:Error|Exception|Interrupt|Timeout|Failed|NotFound|OutOfResources)"
    r"|Empty|StopIteration|SystemExit|NVMLError_\w+|gaierror"
)
_RAISED = re.compile(
    rf"(?<![\w./])(?:(?P<module>[a-z_]\w{{0,40}})[\w.]{{0,80}}\.)?(?P<kind>{_KIND})"
    r"(?:\([\w.]+\))?(?:: ?(?P<message>.*)|$)"  # Ray puts the remote class in brackets
)
# At the end of a traceback, a class may have any name.
_QUALIFIED = re.compile(
    r"(?<![\w./])(?P<module>[a-z_]\w{0,40})[\w.]{0,80}\.(?P<kind>[A-Z]\w{0,60}): (?P<message>.+)"
)
_ABORTED = re.compile(r"(?P<kind>what\(\)|Fatal Python error): +(?P<message>.+)")
_FRAME = re.compile(
    r"\\?\", line \d+,? in (?P<function>[\w<>.]+)"
    r"|\.py:\d+, in (?P<notebook_function>[\w.]+)"
)
_FAILING_CODE = re.compile(rf"(?<!\w)(?:raise (?:\w+\.)*(?P<kind>{_KIND})\b|assert )(?P<rest>.*)")
_PROCESS = re.compile(r"pid=\d+|\[rank\d+\]")
_RANK = re.compile(r"(?<![a-zA-Z])(?:[DPT]P\d+[_ ]?)+|(?<=\[rank)\d+|(?<=Worker rank=)\d+")
_REMARK = re.compile(r"\bINFO\b|except |(?i:warn|ignor)")
_WARNING = re.compile(r"\b(?:WARNING|DEBUG)\b|Warning: ")
# What a logger, a tool or a writer puts before an exception ends so. Prose and code do not.
_BEFORE_RAISED = re.compile(r"(?:^|[\])>:|`\"'*#-]|\dZ|^E)\s*$")
_IS_CHAINED = re.compile(r"During handling of the above|was the direct cause of")
_ENDS_IN_NEXT_LINE = re.compile(r"(?::|validation errors? for [\w.]+)$")
# JSON escapes line ends, and a web form may turn them into spaces.
_LOST_LINE_END = re.compile(r"\\n| (?=(?:ERROR|WARNING|INFO) \d\d-\d\d )")
_PREFIX = re.compile(r".*(?:\.py:\d+\]|pid=\d+[^)]*\)|\[rank\d+\]:)")


@dataclass(frozen=True)
class Frame:
    path: str
    function: str


@dataclass
class Raised:
    hit: Hit
    kind: str
    message: str
    module: str | None  # of the exception's class
    frames: list[Frame]
    code: str  # what the innermost frame was running
    rank: str | None
    is_quoted: bool = False  # within a sentence, such as a report's title
    led_to: "Raised | None" = None


@dataclass
class _Process:
    """What one process has printed of its current traceback."""

    frames: list[Frame] = field(default_factory=list)
    code: Hit | None = None
    rank: str | None = None
    is_ignored: bool = False
    last: Raised | None = None
    is_chained: bool = False
    is_unfinished: bool = False  # the last message goes on in the next line


class Tracebacks:
    """Keeps only the two ends of a log: a start fails early, and a long life ends late."""

    def __init__(self) -> None:
        self._first: list[Passage] = []
        self._last = deque[Passage](maxlen=_PASSAGES_KEPT)

    def watch(self, passages: Iterator[Passage]) -> Iterator[Passage]:
        for passage in passages:
            if matches(_HAS_ERROR, passage.squeezed):
                (self._first if len(self._first) < _PASSAGES_KEPT else self._last).append(passage)
            yield passage

    def raised(self) -> list[Raised]:
        found: list[Raised] = []
        processes: dict[str, _Process] = defaultdict(_Process)
        for hit in self._lines():
            name = _PROCESS.search(hit.text)
            if raised := _read(processes[name[0] if name else ""], hit):
                found.append(raised)
        return found + [cut for process in processes.values() if (cut := _cut_short(process))]

    def _lines(self) -> Iterator[Hit]:
        lines: dict[int, tuple[int, str]] = {}
        for passage in (*self._first, *self._last):
            for line, position, text in passage.lines():
                # Passages overlap, and one of them has the line whole.
                if len(text) > len(lines.get(line, (0, ""))[1]):
                    lines[line] = position, text
        for line, (position, text) in lines.items():
            for part in _LOST_LINE_END.split(text) if text.count(", line ") > 1 else [text]:
                words = " ".join(part[:_ROW_CHARACTERS].split())
                yield Hit(position, line, words, "", (), is_warning=False)


def _read(process: _Process, hit: Hit) -> Raised | None:
    text = hit.text
    if "Traceback (most" in text:
        process.frames, process.code, process.rank = [], None, _rank(text)
        process.is_unfinished = False
    elif "Exception ignored" in text:
        process.is_ignored = True
    elif _IS_CHAINED.search(text):
        process.is_chained = True
    elif frame := _FRAME.search(text):
        path = text[: frame.start()].rpartition('"')[2].rpartition(" ")[2].replace("\\", "/")
        function = frame["function"] or frame["notebook_function"]
        process.frames = [*process.frames[-_FRAMES_KEPT:], Frame(path, function)]
        process.code, process.is_unfinished = None, False
    elif process.is_unfinished and process.last:
        process.last.message += " " + _PREFIX.sub("", text, 1).strip()
        process.is_unfinished = False
    elif match := _exception_in(text, in_traceback=bool(process.frames)):
        return _end(process, hit, match)
    elif process.frames and not process.code and any(map(str.isalpha, text)):
        process.code = hit
    return None


def _exception_in(text: str, in_traceback: bool) -> re.Match[str] | None:
    match = _RAISED.search(text) or _ABORTED.search(text)
    if not (match := match or (_QUALIFIED.search(text) if in_traceback else None)):
        return None
    before = text[: match.start()]
    if USERS_TEXT.search(before.lower().replace(" ", "").encode()) or "raise " in before:
        return None
    # Outside a traceback, a word such as "Error:" is a logger's or a writer's.
    is_vague = not match["message"] or match["kind"] in ("Error", "Failed", "Timeout")
    if is_vague and not in_traceback:
        return _exception_in(match["message"], False) if match["message"] else None
    is_last_line = in_traceback and not before.endswith(("with ", "except "))
    is_told = not is_vague and not _REMARK.search(before)
    return match if is_last_line or is_told or _BEFORE_RAISED.search(before) else None


def _end(process: _Process, hit: Hit, match: re.Match[str]) -> Raised | None:
    before = match.string[: match.start()]
    if _WARNING.search(before) and not process.code:
        return None
    code = _PREFIX.sub("", process.code.text, 1).strip() if process.code else ""
    message = match["message"] or (code if match["kind"] == "AssertionError" else "")
    rank = _rank(before) or process.rank
    kind = "Abort" if match.re is _ABORTED else match["kind"]
    raised = Raised(hit, kind, message, match.groupdict().get("module"), process.frames, code, rank)
    raised.is_quoted = not process.frames and not _BEFORE_RAISED.search(before)
    if process.is_chained and process.last:
        process.last.led_to = raised
    is_harmless = process.is_ignored or _WARNING.search(before)
    process.frames, process.code, process.last = [], None, raised
    process.is_ignored = process.is_chained = False
    process.is_unfinished = bool(_ENDS_IN_NEXT_LINE.search(message))
    return None if is_harmless else raised


def _cut_short(process: _Process) -> Raised | None:
    """An excerpt may end at the statement that raised, before the exception is printed."""
    hit = process.code
    if process.is_ignored or not hit or not (failing := _FAILING_CODE.search(hit.text)):
        return None
    kind = failing["kind"] or "AssertionError"
    message = failing["rest"].strip("()") if failing["kind"] else failing[0]
    if _WARNING.search(hit.text):
        return None
    rank = _rank(hit.text) or process.rank
    return Raised(hit, kind, message, None, process.frames, failing[0], rank)


def _rank(prefix: str) -> str | None:
    found = _RANK.search(prefix)
    return found[0].replace("_", " ").strip() if found else None
