"""Deciding from the ranks' pulses whether a replica has stalled, and which rank is to blame."""

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from inspan.core.ipc.heartbeat import BEAT_SECONDS, LEAST_STALL_SECONDS, Phase, Pulse
from inspan.core.ipc.process import Activity
from inspan.core.protocol.messages import WorkerInfo
from inspan.core.protocol.ranks import Group, Routes
from inspan.core.protocol.step import StepPlan

# Seconds without any progress, for the slowest honest case: a cold network disk, a first compile.
START_PATIENCE: dict[Phase, float] = {
    "importing": 300,
    "opening its device": 120,
    "connecting": 120,
    "loading": 300,
    "compiling": 600,
    "warming up": 200,
    "sizing": 120,
}
START_SILENCE = 100.0  # loading a large library holds the GIL
_LATE_SECONDS = 2 * BEAT_SECONDS
_MISSED_BEATS = 6 * BEAT_SECONDS
# A device reports nothing until its step ends. Each of these earns a step one more timeout. At
# 8 TFLOPS, they take a 70B model 18 s and 11 s.
_TOKENS_A_TIMEOUT = 1024
_ATTENDED_PAIRS_A_TIMEOUT = 1 << 25
_BUS_SECONDS_A_TIMEOUT = 10


class Stall(NamedTuple):
    rank: int | None  # None when every rank is alive and waiting for a link
    seconds: float
    is_silent: bool


class Work(NamedTuple):
    """The oldest step in flight."""

    owing: Collection[int]  # the ranks that have not ended it
    timeouts: int  # how many it may take


def timeouts_for(plan: StepPlan) -> int:
    # A tower takes all of an image at once, however little of it the step computes.
    tokens = sum(plan.counts) + sum(image.rows * image.columns for _, image in plan.images)
    pairs = sum(map(operator.mul, plan.counts, plan.starts))
    return 1 + tokens // _TOKENS_A_TIMEOUT + pairs // _ATTENDED_PAIRS_A_TIMEOUT + len(plan.adapters)


def timeouts_for_the_bus(workers: Collection[WorkerInfo]) -> int:
    """Beside a step's own: one of a few tokens may read all that lies in host memory."""
    offloaded = filter(None, (worker.offloaded for worker in workers))
    seconds = sum(one.pinned_bytes / one.bus_bytes_per_second for one in offloaded)
    return int(seconds / _BUS_SECONDS_A_TIMEOUT)


@dataclass
class _Vitals:
    heard: float
    pulse: Pulse = field(default_factory=Pulse)
    worked: float = 0.0  # since any rank last made progress
    asleep_since: float | None = None  # in this silence, at every look


class Watchdog:
    def __init__(self, ranks: int, tensor_size: int, timeout: float, clock: Callable[[], float]):
        self._tensor_size = tensor_size
        self._timeout = timeout
        self._clock = clock
        self._moved = clock()
        self._vitals = [_Vitals(self._moved) for _ in range(ranks)]

    def pulse(self, rank: int) -> Pulse:
        return self._vitals[rank].pulse

    def hear(self, rank: int, message: object) -> None:
        vitals = self._vitals[rank]
        vitals.heard, vitals.asleep_since = self._clock(), None
        if isinstance(message, Pulse):
            before, vitals.pulse = vitals.pulse, message
            if message == replace(before, worked=message.worked):
                vitals.worked += message.worked - before.worked
                return
        self._move(vitals.heard)

    def silent_rank(self) -> int | None:
        """The one that was heard longest ago, if it has missed several beats."""
        rank = min(range(len(self._vitals)), key=lambda rank: self._vitals[rank].heard)
        return rank if self._clock() - self._vitals[rank].heard > _MISSED_BEATS else None

    def check(self, work: Work | None) -> Stall | None:
        now = self._clock()
        for rank, vitals in enumerate(self._vitals):
            least = 0 if vitals.pulse.phase in ("serving", "capturing") else START_SILENCE
            if now - vitals.heard > max(self._timeout, least):
                return Stall(rank, now - vitals.heard, is_silent=True)

        busy = work.owing if work else self._starting_ranks()
        if not busy:
            self._move(now)
        elif now - self._moved > self._patience(busy, work):
            silent = self.silent_rank()
            culprit = self._straggler(busy) if silent is None else silent
            return Stall(culprit, now - self._moved, is_silent=silent is not None)
        return None

    def check_closely(
        self, work: Work | None, allowed: Callable[[], float], activity: Callable[[int], Activity]
    ) -> Stall | None:
        """An early verdict, on evidence that a busy host cannot give.

        A silent rank must be stopped, or have had all its threads asleep. One that lags must have
        had its device at work for longer than the step is `allowed`.
        """
        now = self._clock()
        for rank, vitals in enumerate(self._vitals):
            silence = now - vitals.heard
            if silence <= _LATE_SECONDS or vitals.pulse.phase != "serving":
                continue
            # Two looks, since it may be the engine that has not run, with pulses unread.
            if (state := activity(rank)) == "busy":
                vitals.asleep_since = None
            elif vitals.asleep_since is None:
                vitals.asleep_since = now
            else:
                patience = max(LEAST_STALL_SECONDS, 0 if state == "stopped" else allowed())
                if now - vitals.asleep_since + _LATE_SECONDS >= patience:
                    return Stall(rank, silence, is_silent=True)
        if work and now - self._moved > LEAST_STALL_SECONDS:
            culprit = self._straggler(work.owing)
            lagging = work.owing if culprit is None else [culprit]
            if min(self._vitals[r].worked for r in lagging) >= max(LEAST_STALL_SECONDS, allowed()):
                return Stall(culprit, now - self._moved, is_silent=False)
        return None

    def _move(self, now: float) -> None:
        self._moved = now
        for vitals in self._vitals:
            vitals.worked = 0.0

    def _starting_ranks(self) -> list[int]:
        phases = enumerate(vitals.pulse.phase for vitals in self._vitals)
        return [rank for rank, phase in phases if phase not in ("waiting", "serving")]

    def _patience(self, busy: Collection[int], work: Work | None) -> float:
        if work:
            return self._timeout * work.timeouts
        phases = (self.pulse(rank).phase for rank in busy)
        return max(max(START_PATIENCE.get(phase, 0), 2 * self._timeout) for phase in phases)

    def _straggler(self, busy: Collection[int]) -> int | None:
        """Later stages wait for the first that is busy, and its ranks for the one that lags."""
        if connecting := {rank for rank in busy if self.pulse(rank).phase == "connecting"}:
            return min(set(busy) - connecting, default=None)
        stage = min(busy) // self._tensor_size
        ranks = [rank for rank in sorted(busy) if rank // self._tensor_size == stage]

        def advance(rank: int) -> tuple[int, int, bool]:
            pulse = self.pulse(rank)
            return pulse.steps, pulse.collectives, pulse.in_collective

        first = self.pulse(ranks[0])
        # A GPU's collectives are queued, so its host may wait outside them.
        may_be_inside = first.in_collective or (first.is_gpu and first.collectives and ranks[1:])
        if may_be_inside and len(ranks) == self._tensor_size and len(set(map(advance, ranks))) == 1:
            return None
        outside = [rank for rank in ranks if not self.pulse(rank).in_collective]
        laggard = min(outside or ranks, key=advance)
        # The stage before has ended the step, so what this rank waits for has been sent.
        is_receiving = any(rank < stage * self._tensor_size for rank in self.pulse(laggard).group)
        return None if is_receiving else laggard


def involved_groups(
    routes: Routes, pulses: Sequence[Pulse], ranks: Collection[int], has_stalled: bool
) -> tuple[Group, ...]:
    """The groups whose links can explain that `ranks` have stalled or failed."""
    own = [group for group in routes if any(rank in ranks for rank in group)]
    named = [group for group in own if any(pulses[rank].group == group for rank in ranks)]
    # A group with a member that is held up in another only waits for that one.
    found = [g for g in named if all(pulses[rank].group in (g, ()) for rank in g)] or named
    if has_stalled and all(pulses[rank].phase != "connecting" for rank in ranks):
        found += [group for group in own if routes[group].is_queued]  # unseen by the host
    return tuple(group for group in own if group in found or not found)
