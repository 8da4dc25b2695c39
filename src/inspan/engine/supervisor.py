"""Bringing a replica's workers up, and again after each breakdown."""

import itertools
from typing import NoReturn, TypeVar

from msgspec.structs import replace

from inspan.checkpoint.stamps import require_unchanged
from inspan.core.errors import Cause, InspanError
from inspan.core.messages import (
    Capacity,
    Incident,
    Load,
    Loaded,
    Model,
    Notice,
    Progress,
    Ready,
    RouteResult,
)
from inspan.core.seats import DeviceFacts, Route
from inspan.engine.devices import require_devices
from inspan.engine.front_link import FrontLink
from inspan.engine.ladder import choose_route, remember_stall
from inspan.engine.launcher import Launcher
from inspan.engine.loop import StepLoop
from inspan.engine.remedies import find_remedy
from inspan.engine.workers import Breakdown, Workers

_Reply = TypeVar("_Reply", DeviceFacts, Loaded)
_LOSSES = (Cause.PEER_UNREACHABLE, Cause.WORKER_DIED)


class Supervisor:
    """The front counts the restarts, and ends this process when there have been too many."""

    def __init__(self, front: FrontLink, launcher: Launcher) -> None:
        self._front = front
        self._launcher = launcher
        self._settings = front.start.settings
        self._workers: Workers | None = None
        self._facts: list[DeviceFacts] = []
        self._route: Route | None = None
        self._results: list[RouteResult] = []
        self._rejected: list[Route] = []
        self._has_other_routes = True
        self._capacity: Capacity | None = None
        self._told: set[str] = set()

    @property
    def _has_worked(self) -> bool:
        return self._capacity is not None or self._front.start.has_worked

    def run(self) -> NoReturn:
        """Ends by raising: ChannelClosed when the front hangs up, or InspanError."""
        lives = itertools.count()
        try:
            while True:
                self._recover(*self._live(next(lives)))
        finally:
            self._stop_workers()

    def _live(self, life: int) -> tuple[Breakdown, list[int]]:
        """How it ended, and the requests that were then being computed."""
        loop = None
        try:
            workers, ready = self._bring_up(life)
            loop = StepLoop(self._front, workers, self._settings, ready)
            self._front.send(ready)
            loop.run()
        except Breakdown as breakdown:
            return breakdown, loop.requests_in_flight if loop else []
        except InspanError as error:
            if error.cause not in _LOSSES:
                raise
            # Of a machine that the launcher was calling on, or of the ladder's processes.
            incident = Incident(cause=error.cause, seen=error.seen, fix=error.fix)
            return Breakdown(incident, "connecting"), []

    def _bring_up(self, life: int) -> tuple[Workers, Ready]:
        settings, launcher = self._settings, self._launcher
        workers = self._start_workers(self._route or Route())
        require_devices(settings, launcher.seats, self._facts)
        model = self._await_model(workers)
        require_unchanged(model.stamps)
        folders = launcher.model_folders(model.folder)
        if self._route is None:
            self._route = self._choose_route()
            if self._route.environment:
                workers = self._start_workers(self._route)

        for rank, channel in enumerate(workers.crew.channels):
            placement = workers.crew.placement(rank, settings.tensor_parallel_size)
            own = Model(folders[rank], model.spec)
            channel.send(Load(settings, own, placement, self._route, self._has_worked))
        replies = self._gather(workers, Loaded)
        require_unchanged(model.stamps)  # while they were being read
        self._capacity = replies[0].capacity
        infos = [reply.worker for reply in replies]
        return workers, Ready(self._capacity, infos, self._route.transport, life, self._results)

    def _choose_route(self) -> Route:
        settings, notify = self._settings, self._front.notify
        if len(self._facts) == 1:
            if settings.transport != "auto" and not (self._has_worked or self._front.start.replica):
                notify(f"--transport {settings.transport} is not needed. One rank has no links.")
            return Route()
        try:
            self._results.clear()
            report = self._results.extend
            return choose_route(
                self._launcher, settings, self._facts, notify, self._rejected, report
            )
        except InspanError as error:
            if error.cause == Cause.WORKER_DIED or not (self._rejected and self._has_worked):
                raise
        # What stalls every transport is more likely a request, which the front then isolates.
        notify("No other transport is left. Going back to the fastest that passes its test.")
        self._rejected, self._has_other_routes = [], False
        return self._choose_route()

    def _start_workers(self, route: Route) -> Workers:
        self._stop_workers()
        self._workers = Workers(self._launcher, self._settings, route.environment)
        facts = self._gather(self._workers, DeviceFacts)
        if not route.environment:  # verdicts are remembered under the user's own variables
            self._facts = facts
        return self._workers

    def _stop_workers(self) -> None:
        workers, self._workers = self._workers, None
        for rank, ending in enumerate(workers.crew.stop() if workers else []):
            if workers and ending == "cannot be killed":
                self._front.notify(
                    f"The worker of {workers.crew.describe(rank)} cannot be killed. It is stuck in "
                    "a driver and may hold its device's memory until the machine restarts."
                )

    def _await_model(self, workers: Workers) -> Model:
        while self._front.model is None:  # as long as a download takes
            self._turn(workers)
        return self._front.model

    def _gather(self, workers: Workers, kind: type[_Reply]) -> list[_Reply]:
        replies: dict[int, _Reply] = {}
        while len(replies) < workers.size:
            replies |= {rank: m for rank, m in self._turn(workers) if isinstance(m, kind)}
        return [replies[rank] for rank in range(workers.size)]

    def _turn(self, workers: Workers) -> list[tuple[int, object]]:
        workers.wait(self._front.channel)
        self._front.orders()  # any are for an earlier life
        messages = workers.receive()
        for rank, message in messages:
            if isinstance(message, Progress) and rank == 0:
                self._front.send(message)
            elif isinstance(message, Notice) and message.text not in self._told:
                self._told.add(message.text)
                self._front.send(message)
        workers.watch()
        return list(messages)

    def _recover(self, breakdown: Breakdown, suspects: list[int]) -> None:
        incident = breakdown.incident
        remedy = find_remedy(breakdown, self._settings, self._capacity)
        if remedy and remedy.rejects_route and not self._has_other_routes:
            remedy = None
        if remedy is None and not self._has_worked:  # and it would not now
            raise InspanError(incident.cause, incident.seen, incident.fix)
        announcement = remedy.announcement if remedy else ""
        self._front.send(replace(incident, remedy=announcement, suspects=suspects))
        self._stop_workers()
        if remedy:
            self._settings = remedy.settings
            if remedy.rejects_route and self._route:
                remember_stall(self._launcher, self._settings, self._facts, self._route)
                self._rejected.append(self._route)
                self._route = None
        seats = self._launcher.seats
        self._launcher.renew()
        if self._launcher.seats != seats:
            self._route = None
