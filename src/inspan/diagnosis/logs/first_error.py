"""Which exception started the trouble, and where it was raised."""

import re
from collections.abc import Iterator, Sequence

import msgspec

from inspan.diagnosis.logs import course
from inspan.diagnosis.logs.passages import squeeze
from inspan.diagnosis.logs.scan import Log, matches
from inspan.diagnosis.logs.signs import TERMS, ErrorSign, pattern
from inspan.diagnosis.logs.tracebacks import Raised

# A trial run calls what serving does, and reading the settings calls what loading does.
_PHASES = ("importing", "capture", "configuring", "loading", "connecting", "serving")
_MILESTONES = {
    TERMS["loading_began"]: "loading",
    TERMS["capture_began"]: "capture",
    course.READY: "serving",
    course.ANSWERED: "serving",
}
PATTERNS = tuple(_MILESTONES)
_INSTALLED = re.compile(r".*(?:site|dist)-packages/(\w+)")
_FROM_SOURCE = re.compile(r"(?:^|/)(vllm|sglang|inspan|transformers_modules|transformers|triton)/")
# These only carry a call or check its arguments for the package above them.
_GO_BETWEENS = {"pydantic", "pydantic_core", "requests", "urllib3", "httpx", "httpcore", "uvloop"}
_TORCH_PLUMBING = re.compile(r"torch/(?:nn/modules/module|_ops|utils/_\w+)\b")
_MESSAGE_CHARACTERS = 400


class FirstError(msgspec.Struct, frozen=True):
    line: int
    kind: str
    message: str
    rank: str | None
    phase: str | None
    package: str | None
    function: str | None
    is_follow_on: bool  # it only reports a failure elsewhere, which the log does not show


def first_raised(log: Log, all_raised: Sequence[Raised]) -> Raised | None:
    """Errors that the server outlived do not count, and one that tells of another comes last."""
    best, best_doubt = None, (True, True, True)
    for raised in all_raised:
        doubt = (_is_follow_on(raised), course.was_passed(log, raised.hit), raised.is_quoted)
        if (not best or doubt < best_doubt) and not _came_to_nothing(log, raised):
            best, best_doubt = raised, doubt
            if not any(doubt):
                break
    if best and not best.frames:  # a report's title often repeats the error of its traceback
        return next((each for each in all_raised if each.frames and _same(each, best)), best)
    return best


def chain(raised: Raised | None) -> Iterator[Raised]:
    while raised:
        yield raised
        raised = raised.led_to


def describe(log: Log, root: Raised) -> FirstError:
    """A bare exception, such as a queue's timeout, is told by the one that it led to."""
    told = (each for each in chain(root) if each.message and not _is_follow_on(each))
    raised = next(told, root)
    package, function = _origin(raised)
    message = raised.message[:_MESSAGE_CHARACTERS]
    phase = next(filter(None, map(_phase_of_frames, chain(root))), None) or _phase_at(log, raised)
    return FirstError(
        raised.hit.line,
        raised.kind,
        message + "..." * (message != raised.message),
        raised.rank,
        phase,
        package,
        function,
        _is_follow_on(raised),
    )


def fits(sign: ErrorSign, raised: Raised, phase: str | None) -> bool:
    facts = (
        (sign.kind, raised.kind),
        (sign.message, raised.message),
        (sign.about, raised.message),
        (sign.phase, phase or ""),
        (sign.package, _origin(raised)[0] or ""),
        (sign.within, _trail(raised)),
    )
    is_excluded = sign.unless and matches(pattern(sign.unless), squeeze(raised.message))
    return not is_excluded and all(
        matches(pattern(fact), squeeze(text)) for fact, text in facts if fact
    )


def _came_to_nothing(log: Log, raised: Raised) -> bool:
    return course.was_survived(log, raised.hit) or course.is_in_shutdown(log, raised.hit)


def _is_follow_on(raised: Raised) -> bool:
    return matches(TERMS["follow_on"], squeeze(f"{raised.kind}: {raised.message}"))


def _same(one: Raised, other: Raised) -> bool:
    return (one.kind, one.message[:20]) == (other.kind, other.message[:20])


def _trail(raised: Raised) -> str:
    frames = "".join(f"{frame.path}:{frame.function};" for frame in raised.frames)
    return f"{frames}>{raised.code}"


def _phase_of_frames(raised: Raised) -> str | None:
    trail = squeeze(_trail(raised))
    return next((phase for phase in _PHASES if matches(TERMS[f"in_{phase}"], trail)), None)


def _phase_at(log: Log, raised: Raised) -> str | None:
    position = raised.hit.position
    start = max((start for start in course.starts(log) if start <= position), default=0)
    passed = [
        (hit.position, phase)
        for milestone, phase in _MILESTONES.items()
        for hit in log.hits(milestone)
        if start <= hit.position < position
    ]
    if passed:
        return max(passed)[1]
    return "importing" if raised.kind in ("ImportError", "ModuleNotFoundError") else None


def _origin(raised: Raised) -> tuple[str | None, str | None]:
    """The innermost frame in a package, past Python's own library and mere go-betweens."""
    for frame in reversed(raised.frames):
        found = _INSTALLED.match(frame.path) or _FROM_SOURCE.search(frame.path)
        if found and found[1] not in _GO_BETWEENS and not _TORCH_PLUMBING.search(frame.path):
            return found[1], frame.function
    return (None if raised.module in _GO_BETWEENS else raised.module), None
