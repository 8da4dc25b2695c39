"""How each run in a log went: where it began, and whether it got ready, died or stalled.

A bug report may hold several runs, such as one that fails and one that works.
"""

import math
import re
from collections.abc import Sequence

from inspan.diagnosis.logs.scan import Hit, Log
from inspan.diagnosis.logs.sign import either

BEGAN = either(
    r"vllm api server version",
    r"non-default args:",
    r"server_args=serverargs\(",
    r"initializing an? (?:v[01])? llm engine",
)
READY = either(
    r"application startup complete",
    r"the server is fired up and ready to roll",
    r"starting vllm (?:api)? server \d? on http",
    r"init engine \(profile, create kv cache, warmup model\) took",
    r"ready in [\d.]+ s at",
)
ANSWERED = either(
    r"post /(?:v1/[a-z/]+|generate) http/[\d.]+ 200",
    r"processed prompts: 100%",
    r"avg generation throughput: (?:[1-9]|0\.[1-9])",
    r"gen throughput \(token/s\): [1-9]",
)
DIED = either(
    r"engine core initialization failed",
    r"enginecore (?:failed to start|encountered a fatal error)",
    r"workerproc (?:initialization failed|failed to start|hit an exception)",
    r"engine process failed to start",
    r"(?:async)? engine dead error",
    r"scheduler hit an exception",
    r"received sigquit",
    r"died unexpectedly",
    r"error executing method",
    r"exception in worker",
    r"childfailederror",
    r"nccl error(?::|in)",
    r"inspan: \[",
)
COLLECTIVES_BEGAN = either(
    r"(?:vllm|sglang) is using nccl==",
    r"init torch distributed begin",
    r"comminitrank\w{0,20} comm 0x",
    r"nccl info (?:connected all rings|channel \d\d)",
    r"(?:reading|generating) gpu p2p access cache",
)
COLLECTIVES_WORKED = either(
    r"starting to load model",
    r"loading (?:model weights|weights|safetensors checkpoint|pt checkpoint)",
    r"init torch distributed ends",
    r"load weight begin",
    r"capturing cuda ?graph",
    r"avg bus bandwidth",
    r"sanity check is successful|nccl is successful",
)
WAITING = either(
    r"no available (?:shared memory broadcast)? block found in \d+ second",
    r"waiting for \d+ local, \d+ remote core engine proc",
    r"waiting for output from mqllmengine",
)
TIMED_OUT = either(
    r"watchdog caught collective operation timeout",
    r"processgroupnccls watchdog got stuck",
    r"watchdog timeout \(",
    r"rpc call to \w+ timed out",
    r"engine iteration timed out",
    r"raychanneltimeouterror",
)
# What people write around a log. Libraries' own advice about hangs is worded otherwise.
SAID_TO_HANG = either(
    r"[^c]hangs (?:forever|indefinitely|at|during|after|here|on|with|when)",
    r"(?:gets?|got|is|was) stuck (?:at|on|here|after|forever|during|in)",
    r"no (?:further|more) (?:output|logs?)",
)
_KILLED = r"killed"
PATTERNS = (
    *(BEGAN, READY, ANSWERED, DIED, COLLECTIVES_BEGAN, COLLECTIVES_WORKED),
    *(WAITING, TIMED_OUT, SAID_TO_HANG, _KILLED),
)


def followed_by(log: Log, hit: Hit, pattern: str) -> bool:
    """Whether the same run says this later, before it dies."""
    ends = [end for marker in (BEGAN, DIED) for end in log.hits(marker)]
    limit = min((end.position for end in ends if end.position > hit.position), default=math.inf)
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

    def latest(*patterns: str) -> int:
        places = [mark.position for pattern in patterns for mark in log.hits(pattern)]
        return max((place for place in places if place <= hit.position), default=-1)

    return latest(DIED) > latest(BEGAN, READY)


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
    words = [hit for hit in log.hits(_KILLED) if re.search(r'Killed(\\n)?("|$)', hit.text)]
    return [] if log.hits(DIED) else words


def stopped_at_first_collective(log: Log) -> Sequence[Hit]:
    """The last line on setting up collectives, if the run neither got past them nor raised."""
    last = log.hits(COLLECTIVES_BEGAN)[-1:]
    began = [hit.position for hit in log.hits(BEGAN) if last and hit.position < last[0].position]
    start = max(began, default=0)
    ends = [COLLECTIVES_WORKED, READY, ANSWERED] + ([] if log.hits(TIMED_OUT) else [DIED])
    went_on = any(hit.position > start for end in ends for hit in log.hits(end))
    return [] if went_on else last
