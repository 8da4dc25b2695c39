"""Going down a chain of rungs, and making a route of those that passed."""

import contextlib
import math
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from inspan.core.seats import DeviceFacts, Route
from inspan.engine.ladder.memory import Memory
from inspan.engine.ladder.prober import Prober
from inspan.engine.ladder.rungs import has_racy_protocol
from inspan.engine.ladder.verdict import Verdict
from inspan.transport.trials import DECODE_BYTES, TIMED_BYTES

_KNOWN_RACE = "RCCL 2.27.7 is known to hang on gfx12 cards, and no later one is known to be safe."
_WORTH_A_SECOND_TRANSPORT = 0.8  # of the first one's time


def climb(chain: Sequence[Route], judge: Callable[[Route], Verdict]) -> list[Verdict]:
    """The verdicts up to the first pass."""
    failed: list[Verdict] = []
    for route in chain:
        if any(v.is_incurable and v.route.transport == route.transport for v in failed):
            continue
        verdict = judge(route)
        if not verdict.fault:
            return [*(earlier.cured_by(route) for earlier in failed), verdict]
        failed.append(verdict)
    return failed


def probe(route: Route, facts: Sequence[DeviceFacts], prober: Prober, memory: Memory) -> Verdict:
    if route == Route("nccl") and has_racy_protocol(facts):
        verdict = Verdict.failed(route, _KNOWN_RACE)
    else:
        with memory.risking(route) if route.transport == "nccl" else contextlib.nullcontext():
            verdict = prober.try_rung(route)
    memory.keep(verdict)
    return verdict


def fastest(passed: Sequence[Verdict]) -> Route:
    """The best for decoding, with another for the sizes from which that one is clearly better."""
    small = min(passed, key=lambda verdict: verdict.seconds[DECODE_BYTES])
    bulk = min(passed, key=lambda verdict: verdict.seconds[TIMED_BYTES[-1]])
    last_loss = max(
        index
        for index, size in enumerate(TIMED_BYTES)
        if bulk.seconds[size] >= small.seconds[size] * _WORTH_A_SECOND_TRANSPORT
    )
    if last_loss == len(TIMED_BYTES) - 1:
        return small.route
    return replace(
        small.route,
        environment=small.route.environment | bulk.route.environment,
        bulk=bulk.route,
        bulk_bytes=math.isqrt(TIMED_BYTES[last_loss] * TIMED_BYTES[last_loss + 1]),
    )
