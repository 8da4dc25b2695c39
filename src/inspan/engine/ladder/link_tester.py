"""Trying rungs in throw-away processes, which are kept for as long as they can be trusted."""

import contextlib
from collections.abc import Sequence
from typing import Any

from inspan.core.deadline import Deadline
from inspan.core.errors import Cause, Fault, InspanError
from inspan.core.ipc.channel import wait
from inspan.core.protocol.ranks import Group, LinkRoute
from inspan.core.settings import Settings
from inspan.diagnosis.probe_messages import (
    PROBE_MODULE,
    DeviceTaken,
    Doing,
    FromProbe,
    TakeDevice,
    Trial,
    TrialResult,
)
from inspan.engine.ladder.rungs import Members, has_racy_protocol
from inspan.engine.ladder.verdict import Verdict
from inspan.engine.ladder.verdict_cache import VerdictCache
from inspan.engine.launcher import Launcher
from inspan.engine.rank_group import RankGroup, RankLost

_KNOWN_RACE = "RCCL 2.27.7 is known to hang on gfx12 cards, and no later one is known to be safe."
STEP_SECONDS = 10.0  # or its share of --stall-timeout, if that is raised
_STALL_SHARE = 0.4
_START_SECONDS = 180.0  # importing torch from a cold disk
_ECHO_SECONDS = 1.0  # for the other ranks to fail too, once one has


class _Silence(Exception):
    """Some rank gave no answer. The argument says what happened."""


class LinkTester:
    def __init__(self, launcher: Launcher, settings: Settings) -> None:
        self._launcher, self._settings = launcher, settings
        self._step_seconds = max(STEP_SECONDS, settings.stall_seconds * _STALL_SHARE)
        self._group: RankGroup[FromProbe] | None = None
        self._environment: dict[str, str] = {}
        self._devices: list[DeviceTaken] = []

    def start(self, environment: dict[str, str]) -> list[DeviceTaken]:
        """Have a process for each rank, and say what each found."""
        if self._group and environment == self._environment:
            return self._devices
        self.close()
        self._environment = environment
        everyone = range(len(self._launcher.ranks))
        envs = dict.fromkeys(everyone, environment)
        self._group = group = RankGroup[Any](self._launcher, PROBE_MODULE, FromProbe, envs)
        for rank, channel in enumerate(group.channels):
            channel.send(TakeDevice(group.placement(rank, self._settings.tensor_parallel_size)))
        try:
            self._devices = self._answers(group, everyone, Deadline("starting", _START_SECONDS))
        except _Silence as silence:
            seen = f"The links could not be tested. {silence}"
            fix = "Look in the log above for the reason, and run `inspan doctor`."
            raise InspanError(Cause.WORKER_DIED, seen, fix) from None
        if fault := next((answer for answer in self._devices if isinstance(answer, Fault)), None):
            raise fault.error()  # torch cannot be imported
        return self._devices

    def try_and_keep(self, members: Members, route: LinkRoute, cache: VerdictCache) -> Verdict:
        if route == LinkRoute("nccl") and has_racy_protocol(members.facts):
            verdict = Verdict.failed(route, _KNOWN_RACE)
        else:
            with cache.risking(route) if route.transport == "nccl" else contextlib.nullcontext():
                verdict = self.try_rung(members.group, route)
        cache.keep(verdict)
        return verdict

    def try_rung(self, ranks: Group, route: LinkRoute) -> Verdict:
        """The other ranks' processes stand idle."""
        try:
            devices = self.start(route.environment)
            if fault := next((devices[rank].fault for rank in ranks if devices[rank].fault), None):
                raise fault.error()
        except InspanError as error:
            if not route.environment:  # then no rung is to blame
                raise
            return Verdict(route, Fault.of(error))
        assert self._group
        trial = Trial(ranks, route, in_graphs=not self._settings.enforce_eager)
        for rank in ranks:
            self._group.channels[rank].send(trial)
        try:
            deadline = Deadline("connecting", self._patience(ranks, route))
            answers = self._answers(self._group, ranks, deadline)
        except _Silence as silence:
            return Verdict.failed(route, str(silence))
        verdict = _judge(ranks, route, answers)
        has_raised = not all(isinstance(answer, TrialResult) for answer in answers)
        if has_raised and (None in answers or not verdict.is_incurable):
            self.close()  # a rank may be stuck, or its GPU spoiled
        return verdict

    def close(self) -> list[str]:
        group, self._group = self._group, None
        return group.stop() if group else []

    def _patience(self, ranks: Group, route: LinkRoute) -> float:
        """For connecting. NCCL surveys every card, and the in-graph kernel must be compiled."""
        if route.transport == "nccl":
            return self._step_seconds * (2 + len(ranks) / 4)
        return self._step_seconds * (4 if route.in_graph else 1)

    def _answers(
        self, group: RankGroup[FromProbe], ranks: Sequence[int], deadline: Deadline
    ) -> list[Any]:
        """One for each of `ranks`. After a Fault, None for those that did not follow soon."""
        answers: list[Any] = [None] * len(ranks)
        has_failed = False
        while None in answers and not deadline.passed:
            wait([group.channels[rank] for rank in ranks], deadline.remaining)
            try:
                messages = group.receive(ranks)
            except RankLost as lost:
                who, how = group.describe(lost.rank), self.close()[lost.rank]
                raise _Silence(f"It crashed while {deadline.waiting_for}: {who} {how}.") from None
            for rank, message in messages:
                if not isinstance(message, Doing):
                    answers[ranks.index(rank)] = message
                elif not has_failed:
                    deadline = Deadline(message.what, self._step_seconds)
                if isinstance(message, Fault):
                    has_failed = True
                    deadline = Deadline(deadline.waiting_for, _ECHO_SECONDS)
        if None in answers and not has_failed:
            self.close()
            raise _Silence(f"It hung for {deadline.seconds:g} s while {deadline.waiting_for}.")
        return answers


def _judge(ranks: Group, route: LinkRoute, answers: list[Any]) -> Verdict:
    if faults := [answer for answer in answers if isinstance(answer, Fault)]:
        # Losing a peer mostly follows from another rank's fault.
        first = min(faults, key=lambda fault: fault.cause == Cause.PEER_UNREACHABLE)
        is_named = first.cause != Cause.INTERNAL_ERROR
        return Verdict(route, first) if is_named else Verdict.failed(route, first.seen)
    for rank, outcome in zip(ranks, answers, strict=True):
        if outcome.first_wrong:
            return Verdict.failed(route, f"Rank {rank} got a wrong {outcome.first_wrong}.")
    sizes = answers[0].seconds
    return Verdict(route, None, {size: max(o.seconds[size] for o in answers) for size in sizes})
