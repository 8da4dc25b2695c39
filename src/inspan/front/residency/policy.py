"""Which model is loaded next, and which leave for it. No I/O and no clock.

Models are loaded in the order in which they began to wait, so none starves. One that has just been
loaded keeps its place for a turn while it is in use, so busy models do not swap at each request.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

WHOLE = 1000  # what the models may claim of one device between them
PAUSE_SECONDS = 1.0  # a client that sends one request after another is in use between them
_LEAST_TURN_SECONDS = 10.0
_MOST_TURN_SECONDS = 120.0
_LOADS_A_TURN = 4
Claim = Mapping[int, int]  # of each device


class Standing(NamedTuple):
    claim: Claim
    is_loaded: bool = False
    is_draining: bool = False
    is_busy: bool = False  # with requests that are not held
    waiting_since: float | None = None  # if it is wanted, and not loaded
    last_used: float = 0.0
    turn_ends: float = 0.0


class Plan(NamedTuple):
    """At most one of `load` and `unload`, after which there is a new plan."""

    load: int | None = None
    unload: int | None = None
    drain: frozenset[int] = frozenset()  # the loaded models that hold their new requests
    again_at: float | None = None  # when time alone may change the plan


def turn_seconds(load_seconds: float) -> float:
    return min(max(_LOADS_A_TURN * load_seconds, _LEAST_TURN_SECONDS), _MOST_TURN_SECONDS)


def fit_together(claims: Iterable[Claim], most: int | None) -> bool:
    counters = list(map(Counter, claims))
    taken = sum(counters, Counter())
    return len(counters) <= (most or len(counters)) and all(n <= WHOLE for n in taken.values())


def decide(
    models: Sequence[Standing], most: int | None, idle_seconds: float | None, now: float
) -> Plan:
    waiting = [(m.waiting_since, at) for at, m in enumerate(models) if m.waiting_since is not None]
    drain, times = frozenset[int](), []
    if waiting:
        _, wanted = min(waiting)
        if not (in_the_way := _in_the_way(models, wanted, most)):
            return Plan(load=wanted)
        if (free_at := max(_may_leave_at(models[at]) for at in in_the_way)) > now:
            times.append(free_at)
        else:
            drain = frozenset(in_the_way)
    for at, model in enumerate(models):
        if model.is_loaded and not model.is_busy:
            if at in drain:
                return Plan(unload=at, drain=drain)
            if idle_seconds is not None:
                if model.last_used + idle_seconds <= now and not model.is_draining:
                    return Plan(unload=at, drain=drain)
                times.append(model.last_used + idle_seconds)
    return Plan(drain=drain, again_at=min(times, default=None))


def _in_the_way(models: Sequence[Standing], wanted: int, most: int | None) -> list[int]:
    """The loaded models that must leave. Those in use, then the latest used, stay if they fit."""

    def worth(at: int) -> tuple[bool, bool, float]:
        return not models[at].is_draining, models[at].is_busy, models[at].last_used

    loaded = (at for at, model in enumerate(models) if model.is_loaded)
    staying, leaving = [models[wanted].claim], []
    for at in sorted(loaded, key=worth, reverse=True):
        if fit_together([*staying, models[at].claim], most):
            staying.append(models[at].claim)
        else:
            leaving.append(at)
    return leaving


def _may_leave_at(model: Standing) -> float:
    if model.is_draining:
        return 0.0
    if model.is_busy:
        return model.turn_ends
    return min(model.turn_ends, model.last_used + PAUSE_SECONDS)
