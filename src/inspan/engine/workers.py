"""One life of a replica's workers: their messages, until something breaks down."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from inspan.core.deadline import Deadline
from inspan.core.errors import Cause, Fault
from inspan.core.ipc.channel import Channel, ChannelClosed, wait
from inspan.core.ipc.heartbeat import BEAT_SECONDS, Pulse, WatchClock
from inspan.core.ipc.process import KILLED, Activity, activity
from inspan.core.protocol.messages import Incident, WorkerToEngine
from inspan.core.protocol.ranks import Routes, environments_of
from inspan.core.settings import Settings
from inspan.engine.launcher import Launcher
from inspan.engine.rank_group import RankGroup, RankLost
from inspan.engine.step_times import StepTimes
from inspan.engine.watchdog import Stall, Watchdog, Work, involved_groups

# What a rank reports when the trouble is with another, or with the link between them.
_SECOND_HAND = (Cause.PEER_UNREACHABLE, Cause.COLLECTIVE_LIBRARY_BUG)
_INQUEST_SECONDS = 4.0  # long enough for a frozen rank to be missed


@dataclass(eq=False)
class IncidentError(Exception):
    incident: Incident


class Workers:
    def __init__(self, launcher: Launcher, settings: Settings, routes: Routes) -> None:
        self.routes = routes  # which may be chosen later, if they set no variables
        envs = environments_of(routes)
        self.group = RankGroup[WorkerToEngine](launcher, "inspan.worker", WorkerToEngine, envs)
        self.size = len(self.group.ranks)
        self.times: StepTimes | None = None  # for early verdicts, on ranks of this machine
        self._tensor_size = settings.tensor_parallel_size
        self._watchdog = Watchdog(
            self.size, self._tensor_size, settings.stall_seconds, WatchClock()
        )

    def wait(self, *others: Channel[Any], seconds: float | None = None) -> None:
        wait([*others, *self.group.channels], BEAT_SECONDS if seconds is None else seconds)

    def receive(self) -> list[tuple[int, WorkerToEngine]]:
        """Raises IncidentError if a rank has died or failed."""
        try:
            messages = self.group.receive()
        except RankLost as lost:
            raise self._death(lost.rank) from None
        for rank, message in messages:
            self._watchdog.hear(rank, message)
        if faults := {rank: fault for rank, fault in messages if isinstance(fault, Fault)}:
            raise self._inquest(faults)
        return [(rank, message) for rank, message in messages if not isinstance(message, Pulse)]

    def watch(self, work: Work | None = None) -> None:
        """Raises IncidentError if they have stalled."""
        stall = self._watchdog.check(work)
        if self.times and not stall:
            stall = self._watchdog.check_closely(work, self.times.allowed, self._activity)
        if stall:
            raise self._stall(stall, work)

    def stalled(self, rank: int, seconds: float) -> IncidentError:
        """For a caller that has a deadline of its own."""
        return self._stall(Stall(rank, seconds, is_silent=False))

    def _activity(self, rank: int) -> Activity:
        return activity(self.group.processes[rank].pid)

    def _inquest(self, faults: dict[int, Fault]) -> IncidentError:
        """When one rank fails the others soon do, and theirs may be the first word to arrive."""
        deadline = Deadline("the other ranks' word", _INQUEST_SECONDS)
        dead: list[int] = []
        while all(fault.cause in _SECOND_HAND for fault in faults.values()):
            others = [rank for rank in range(self.size) if rank not in faults]
            if dead or deadline.passed or not others:
                break
            wait([self.group.channels[rank] for rank in others], BEAT_SECONDS)
            for rank in others:
                try:
                    for message in self.group.channels[rank].receive():
                        self._watchdog.hear(rank, message)
                        if isinstance(message, Fault):
                            faults[rank] = message
                except ChannelClosed:
                    dead.append(rank)

        rank = min(faults, key=lambda rank: faults[rank].cause in _SECOND_HAND)
        fault = faults[rank]
        is_link = fault.cause in _SECOND_HAND
        if is_link and dead:
            return self._death(dead[0])
        for reporter in faults:
            self._watchdog.hear(reporter, fault)
        if is_link and (silent := self._watchdog.silent_rank()) is not None:
            return self._stall(Stall(silent, _INQUEST_SECONDS, is_silent=True))
        seen = fault.seen if self.size == 1 else f"In {self.group.describe(rank)}: {fault.seen}"
        is_contained = fault.cause == Cause.GPU_OUT_OF_MEMORY
        incident = self._blame(rank, fault.cause, seen, fault.fix, "", is_link, is_contained)
        return self._involve(incident, faults if is_link else [rank])

    def _death(self, rank: int) -> IncidentError:
        ending = self.group.processes[rank].stop(grace_seconds=2)
        seen = f"The worker of {self.group.describe(rank)} {ending} while {self._doing(rank)}."
        fix = "Signal 9 often means that the host ran out of memory: see `dmesg`."
        incident = self._blame(
            rank, Cause.WORKER_DIED.value, seen, fix, "", False, ending == KILLED
        )
        return self._involve(incident, [rank])

    def _stall(self, stall: Stall, work: Work | None = None) -> IncidentError:
        rank, waiting = stall.rank, range(self.size)
        if work and work.owing:  # later stages only wait for the first that owes the step
            first = min(work.owing) // self._tensor_size * self._tensor_size
            waiting = waiting[first:][: self._tensor_size]
        shown = waiting[0] if rank is None else rank
        lasting = f"for {stall.seconds:.0f} s while {self._doing(shown)}."
        # Only a keeper's ranks, which are on this machine, gain from the answer.
        is_stopped = stall.is_silent and self._activity(shown) == "stopped"
        stack = self.group.processes[shown].examine()
        if rank is None:
            seen = f"Every rank is alive, and has waited for the others {lasting}"
            fix = "Run `inspan links` to test each transport."
            incident = self._blame(None, Cause.COLLECTIVE_LIBRARY_BUG.value, seen, fix, stack, True)
            incident = replace(incident, phase=self._doing(shown))
            return self._involve(incident, waiting, has_stalled=True)
        how = "given no sign of life" if stall.is_silent else "made no progress"
        seen = f"The worker of {self.group.describe(rank)} has {how} {lasting}"
        fix = "Look for a GPU fault in `dmesg`. If the machine is only slow, raise --stall-timeout."
        incident = self._blame(
            rank, Cause.WORKER_STALLED.value, seen, fix, stack, False, is_stopped
        )
        return self._involve(incident, [rank], has_stalled=True)

    def _involve(
        self, incident: Incident, ranks: Collection[int], has_stalled: bool = False
    ) -> IncidentError:
        pulses = [self._watchdog.pulse(rank) for rank in range(self.size)]
        involved = involved_groups(self.routes, pulses, ranks, has_stalled)
        return IncidentError(replace(incident, routes=self.routes, involved=involved))

    def _blame(
        self,
        rank: int | None,
        cause: str,
        seen: str,
        fix: str,
        stack: str,
        is_link: bool,
        is_contained: bool = False,
    ) -> Incident:
        phase, during = self._doing(rank or 0), self._watchdog.pulse(rank or 0).phase
        incident = Incident(cause=cause, seen=seen, fix=fix, phase=phase, stack=stack)
        if rank is not None:
            host, pid = self.group.ranks[rank].host, self.group.processes[rank].pid
            incident = replace(incident, rank=rank, host=host, pid=pid)
        return replace(incident, during=during, is_link=is_link, is_contained=is_contained)

    def _doing(self, rank: int) -> str:
        pulse = self._watchdog.pulse(rank)
        step = f", at step {pulse.steps}" if pulse.phase == "serving" else ""
        collective = f", in collective {pulse.collectives}" if pulse.in_collective else ""
        return pulse.phase + step + collective
