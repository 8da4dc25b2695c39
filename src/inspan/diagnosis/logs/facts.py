"""Whether a sign's fact holds in a log, and the lines that show it."""

import functools
from collections.abc import Callable, Sequence

from inspan.diagnosis.logs import course, setup
from inspan.diagnosis.logs.scan import Hit, Log
from inspan.diagnosis.logs.signs import pattern

_FUNCTIONS: dict[str, Callable[[Log], Sequence[Hit]]] = {
    f"${function.__name__}": function
    for function in (
        course.killed_in_silence,
        course.stalled,
        course.stopped_at_first_collective,
        course.stopped_before_ready,
        setup.calls_across_tunnel,
        setup.calls_odd_address,
        setup.foreign_override,
        setup.mixed_nccl,
        setup.ray_has_the_gpus,
        setup.ray_lacks_the_gpus,
        setup.separate_networks,
        setup.wants_unknown_node,
    )
}


def evidence(log: Log, fact: str) -> list[Hit]:
    hits = list(log.hits(words)) if (words := expression(fact)) else []
    functions = [_FUNCTIONS[line] for line in fact.splitlines() if line in _FUNCTIONS]
    return hits + [hit for function in functions for hit in function(log)]


def is_reasoned(fact: str) -> bool:
    """Whether it comes from a function, which may join two lines."""
    return fact.strip() in _FUNCTIONS


@functools.cache
def expression(fact: str) -> str | None:
    """For the lines that name no function."""
    lines = [line for line in fact.splitlines() if line not in _FUNCTIONS]
    return pattern("\n".join(lines)) if lines else None
