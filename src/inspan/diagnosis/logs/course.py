"""How each run in a log went: where it began, and whether it got ready, died or stalled.

A bug report may hold several runs, such as one that fails and one that works.
"""

import math
import re
from collections.abc import Sequence

from inspan.diagnosis.logs.scan import Hit, Log
from inspan.diagnosis.logs.signs import TERMS

# One start prints several of these, in this order.
_BANNERS = (
    r"vllm api server version",
    r"non-default args:|server_args=serverargs\(",
    r"initializing an? (?:v[01])? llm engine",
)
READY = TERMS["ready"]
ANSWERED = TERMS["answered"]
DIED = TERMS["died"]
COLLECTIVES_BEGAN = TERMS["collectives_began"]
COLLECTIVES_WORKED = TERMS["collectives_worked"]
WAITING = TERMS["waiting"]
TIMED_OUT = TERMS["timed_out"]
SAID_TO_HANG = TERMS["said_to_hang"]
CRASHED = TERMS["crashed"]
_INTERRUPTED = r"keyboardinterrupt"
_STOPPING = TERMS["stopping"]
_KILLED = r"killed"
_EXITED = r"killed|exit ?code|exited with"
PATTERNS = (
    *(*_BANNERS, READY, ANSWERED, DIED, COLLECTIVES_BEGAN, COLLECTIVES_WORKED),
    *(WAITING, TIMED_OUT, SAID_TO_HANG, CRASHED, _INTERRUPTED, _STOPPING, _KILLED, _EXITED),
)


def starts(log: Log) -> list[int]:
    """Where each run begins: at a banner that neither goes on from the last nor echoes it."""
    banners = sorted(
        (hit.position, hit.line, step)
        for step, banner in enumerate(_BANNERS)
        for hit in log.hits(banner)
    )
    found = []
    last_line, last_step = 0, len(_BANNERS)
    for position, line, step in banners:
        if step < last_step or (step == last_step and line > last_line + 1):
            found.append(position)
        last_line, last_step = line, step
    return found


def followed_by(log: Log, hit: Hit, pattern: str) -> bool:
    """Whether the same run says this later, before it dies."""
    ends = [*starts(log), *_places(log, DIED)]
    limit = min((end for end in ends if end > hit.position), default=math.inf)
    return any(hit.position < later.position < limit for later in log.hits(pattern))


def was_survived(log: Log, hit: Hit) -> bool:
    """Whether the server went on to work. After a mere warning, going on at all is enough."""
    if _is_dying(log, hit):
        return False
    if not hit.is_warning:
        return followed_by(log, hit, READY) or followed_by(log, hit, ANSWERED)
    # A warning may come before the banner, so only a death ends its run.
    deaths = [death.position for death in log.hits(DIED) if death.position > hit.position]
    limit = min(deaths, default=math.inf)
    progress = [*working(log), *log.hits(COLLECTIVES_WORKED)]
    return any(hit.position < later.position < limit for later in progress)


def was_passed(log: Log, hit: Hit) -> bool:
    """Whether the run went on to load the model."""
    return not _is_dying(log, hit) and followed_by(log, hit, COLLECTIVES_WORKED)


def _is_dying(log: Log, hit: Hit) -> bool:
    """The notice of a death comes before its traceback, and other ranks go on for a while."""
    return _latest(_places(log, DIED), hit) > _latest(_places(log, *_BANNERS, READY), hit)


def is_in_shutdown(log: Log, hit: Hit) -> bool:
    """Whether a server that was well had been told to stop. Its end is often untidy."""
    start = _latest([*starts(log), *_places(log, READY)], hit)
    stops = [stop for stop in log.hits(_STOPPING) if start < stop.position < hit.position]
    return bool(stops) and _latest(_places(log, DIED, CRASHED, TIMED_OUT), stops[0]) < start


def _places(log: Log, *patterns: str) -> list[int]:
    return [hit.position for pattern in patterns for hit in log.hits(pattern)]


def _latest(places: Sequence[int], until: Hit) -> int:
    return max((place for place in places if place <= until.position), default=-1)


def working(log: Log) -> Sequence[Hit]:
    return sorted([*log.hits(READY), *log.hits(ANSWERED)], key=lambda hit: hit.position)


def stalled(log: Log) -> Sequence[Hit]:
    """Waits that never ended. A long compilation prints the same notices, and then goes on."""
    waits = [
        wait
        for wait in log.hits(WAITING)
        if not any(followed_by(log, wait, end) for end in (READY, ANSWERED, COLLECTIVES_WORKED))
    ]
    return [*waits, *log.hits(TIMED_OUT), *log.hits(SAID_TO_HANG)]


def killed_in_silence(log: Log) -> Sequence[Hit]:
    """SGLang kills itself after any error, so the shell's word counts only where there was none."""
    shells_word = re.compile(r'Killed(\\n)?("|$)|\d\sKilled\s(?!process)')
    words = [hit for hit in log.hits(_KILLED) if shells_word.search(hit.text)]
    return [] if log.hits(DIED) else words


def stopped_at_first_collective(log: Log) -> Sequence[Hit]:
    """The last line on setting up collectives, if the run neither got past them nor raised."""
    last = log.hits(COLLECTIVES_BEGAN)[-1:]
    if not last or _raised_after(log, last[0]):
        return []
    start = _latest(_places(log, *_BANNERS), last[0])
    ends = [COLLECTIVES_WORKED, READY, ANSWERED] + ([] if log.hits(TIMED_OUT) else [DIED])
    went_on = any(hit.position > start for end in ends for hit in log.hits(end))
    return [] if went_on else last


def stopped_before_ready(log: Log) -> Sequence[Hit]:
    """The last sign of life, in a log that shows neither a working server nor an error."""
    steps = [*log.hits(COLLECTIVES_BEGAN), *log.hits(COLLECTIVES_WORKED)]
    if not steps or working(log) or log.hits(DIED) or log.hits(_EXITED):
        return []
    last = max(steps, key=lambda hit: hit.position)
    return [] if _raised_after(log, last) else [last]


def _raised_after(log: Log, hit: Hit) -> bool:
    """A hang also ends in a traceback, once a timeout or a person breaks it off."""
    is_broken_off = log.hits(TIMED_OUT) or log.hits(_INTERRUPTED)
    return not is_broken_off and any(place > hit.position for place in _places(log, CRASHED))
