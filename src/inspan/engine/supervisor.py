"""Bringing a replica's workers up, and again whenever the front says."""

from typing import NoReturn, TypeVar

from msgspec.structs import replace

from inspan.checkpoint.stamps import require_unchanged
from inspan.core.errors import InspanError
from inspan.core.ipc.process import UNKILLABLE
from inspan.core.model.speculation import NO_DRAFTS
from inspan.core.protocol.messages import (
    Incident,
    Load,
    Loaded,
    Model,
    Notice,
    Opened,
    Progress,
    Ready,
    RouteResult,
    Start,
)
from inspan.core.protocol.pools import Costs
from inspan.core.protocol.ranks import DeviceFacts, LinkRoute
from inspan.engine.devices import require_devices
from inspan.engine.front_link import FrontLink
from inspan.engine.ladder import choose_route
from inspan.engine.launcher import Launcher
from inspan.engine.loop import StepLoop
from inspan.engine.workers import IncidentError, Workers
from inspan.scheduler.sizing import fit_pools, step_limits

_Reply = TypeVar("_Reply", DeviceFacts, Opened, Costs, Loaded)


class Supervisor:
    """It reports each incident, and decides nothing: the front answers with a Start or hangs up."""

    def __init__(self, front: FrontLink, launcher: Launcher, start: Start) -> None:
        self._front = front
        self._launcher = launcher
        self._start = start
        self._workers: Workers | None = None
        self._facts: list[DeviceFacts] = []
        self._route: LinkRoute | None = None
        self._results: list[RouteResult] = []
        self._draft_costs = NO_DRAFTS
        self._told: set[str] = set()

    def run(self) -> NoReturn:
        """Ends by raising: ChannelClosed when the front hangs up, or InspanError."""
        try:
            while True:
                self._front.send(self._live())
                self._stop_workers()
                before = self._start.advice, self._launcher.ranks
                self._start = self._front.await_start()
                self._launcher.renew()
                advice = self._start.advice
                if advice.retest or (advice, self._launcher.ranks) != before:
                    self._route = None
        finally:
            self._stop_workers()

    def _live(self) -> Incident:
        loop = None
        try:
            workers, ready = self._bring_up(self._start)
            loop = StepLoop(self._front, workers, self._start.settings, ready, self._draft_costs)
            self._front.send(ready)
            loop.run()
        except IncidentError as error:
            route = self._route if self._start.settings.replica_size > 1 else None
            computing = loop.requests_in_flight if loop else []
            return replace(error.incident, route=route, computing=computing)
        except InspanError as error:  # of the devices, the machines or the ladder
            return Incident(cause=error.cause, seen=error.seen, fix=error.fix)

    def _bring_up(self, start: Start) -> tuple[Workers, Ready]:
        settings, launcher = start.settings, self._launcher
        workers = self._start_workers(self._route or LinkRoute())
        require_devices(settings, launcher.ranks, self._facts)
        model = self._await_model(workers)
        require_unchanged(model.stamps)
        folders = launcher.model_folders(model.folder)
        if self._route is None:
            self._route = self._choose_route()
            if self._route.environment:
                workers = self._start_workers(self._route)

        for rank, channel in enumerate(workers.group.channels):
            placement = workers.group.placement(rank, settings.tensor_parallel_size)
            own = Model(folders[rank], model.spec, speculation=model.speculation, lora=model.lora)
            channel.send(Load(settings, own, placement, self._route, start.has_worked))
        limits = step_limits(settings, model, self._gather(workers, Opened), self._tell_once)
        workers.group.send_to_all(limits)
        costs = self._gather(workers, Costs)
        capacity = fit_pools(settings, limits, costs, start.has_worked, self._tell_once)
        workers.group.send_to_all(capacity)
        loaded = self._gather(workers, Loaded)
        infos, self._draft_costs = [reply.worker for reply in loaded], loaded[0].draft_costs
        require_unchanged(model.stamps)  # while they were being read
        return workers, Ready(capacity, infos, self._route.transport, start.life, self._results)

    def _choose_route(self) -> LinkRoute:
        start, notify = self._start, self._front.notify
        if len(self._facts) == 1:
            if start.settings.transport != "auto" and not (start.life or start.replica):
                transport = start.settings.transport
                notify(f"--transport {transport} is not needed. One rank has no links.")
            return LinkRoute()
        route, self._results = choose_route(
            self._launcher, start.settings, self._facts, notify, start.advice
        )
        return route

    def _start_workers(self, route: LinkRoute) -> Workers:
        self._stop_workers()
        self._workers = Workers(self._launcher, self._start.settings, route.environment)
        facts = self._gather(self._workers, DeviceFacts)
        if not route.environment:  # verdicts are remembered under the user's own variables
            self._facts = facts
        return self._workers

    def _stop_workers(self) -> None:
        workers, self._workers = self._workers, None
        for rank, ending in enumerate(workers.group.stop() if workers else []):
            if workers and ending == UNKILLABLE:
                self._front.notify(
                    f"The worker of {workers.group.describe(rank)} cannot be killed. It is stuck "
                    "in a driver and may hold its device's memory until the machine restarts."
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
            elif isinstance(message, Notice):
                self._tell_once(message.text)
        workers.watch()
        return list(messages)

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._front.notify(text)
