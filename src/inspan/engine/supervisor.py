"""Bringing a replica's workers up, and again whenever the front says."""

from functools import partial
from typing import NoReturn, TypeVar

from msgspec.structs import replace

from inspan.checkpoint.stamps import require_unchanged
from inspan.core.errors import InspanError
from inspan.core.ipc.process import UNKILLABLE
from inspan.core.protocol.cuts import Cuts, Measure, Measured
from inspan.core.protocol.keeping import Park, Resume, Settled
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
    Standby,
    Start,
)
from inspan.core.protocol.pools import Capacity, Costs, StepLimits
from inspan.core.protocol.ranks import DeviceFacts, Routes, environments_of
from inspan.engine.devices import agree_on_cuts, require_devices
from inspan.engine.front_link import FrontLink
from inspan.engine.keeping import beside_spare, open_ledgers
from inspan.engine.ladder import choose_routes
from inspan.engine.launcher import Launcher
from inspan.engine.loop import StepLoop
from inspan.engine.step_times import StepTimes
from inspan.engine.tiers import choose_tiers
from inspan.engine.workers import IncidentError, Workers
from inspan.scheduler.ledger import Ledger
from inspan.scheduler.sizing import fit_pools, step_limits

_Reply = TypeVar("_Reply", DeviceFacts, Opened, Measured, Costs, Loaded, Settled)


class Supervisor:
    """It reports each incident, and decides nothing: the front answers with a Start or hangs up."""

    def __init__(self, front: FrontLink, launcher: Launcher, start: Start) -> None:
        self._front = front
        self._launcher = launcher
        self._start = start
        self._workers: Workers | None = None
        self._facts: list[DeviceFacts] = []
        self._routes = start.follows.routes if start.follows else None
        self._results: list[RouteResult] = start.follows.results if start.follows else []
        self._told: set[str] = set()
        self._could_offload = False

    def run(self) -> NoReturn:
        """Ends by raising: ChannelClosed when the front hangs up, or InspanError."""
        try:
            while True:
                self._could_offload = False
                incident = self._live()
                self._front.send(replace(incident, could_offload=self._could_offload))
                self._stop_workers()
                before = self._start.advice, self._launcher.ranks
                self._start = self._front.await_start()
                self._launcher.renew()
                advice = self._start.advice
                if advice.retest or (advice, self._launcher.ranks) != before:
                    self._routes = None
        finally:
            self._stop_workers()

    def _live(self) -> Incident:
        loop = None
        try:
            start = self._start
            workers, ready = self._bring_up(start)
            is_steady = not any(one.offloaded and one.offloaded.experts for one in ready.workers)
            if ready.kept and start.settings.stall_timeout is None:
                workers.times = StepTimes(is_steady)  # a wrong verdict costs little
            ledgers = open_ledgers(start.keepers[0], ready.capacity) if ready.kept else []
            since = (
                self._stand_by(workers, ready, ledgers) if start.follows else start
            ).distrusts_from
            while True:
                loop = StepLoop(self._front, workers, start.settings, ready, ledgers, since)
                self._front.send(ready)
                loop.run()
                if not self._front.only_saves:
                    workers.group.send_to_all(Park())
                    self._gather(workers, Settled)
                ledgers = open_ledgers(start.keepers[0], ready.capacity)
                since = self._stand_by(workers, ready, ledgers).distrusts_from
        except IncidentError as error:
            computing = loop.requests_in_flight if loop else []
            return replace(error.incident, computing=computing)
        except InspanError as error:  # of the devices, the machines or the ladder
            return Incident(cause=error.cause, seen=error.seen, fix=error.fix)

    def _bring_up(self, start: Start) -> tuple[Workers, Ready]:
        settings, launcher = start.settings, self._launcher
        workers = self._start_workers(self._routes or {})
        if self._facts:  # a spare whose routes set variables has none
            require_devices(settings, launcher.ranks, self._facts)
        model = self._await_model(workers)
        require_unchanged(model.stamps)
        folders = launcher.model_folders(model.folder)
        if self._routes is None:
            self._routes = workers.routes = self._choose_routes()
            if environments_of(self._routes):
                workers = self._start_workers(self._routes)

        for rank, channel in enumerate(workers.group.channels):
            placement = workers.group.placement(rank, settings.tensor_parallel_size)
            own = Model(folders[rank], model.spec, speculation=model.speculation, lora=model.lora)
            keeper = start.keepers[rank] if start.keepers else None
            kept = start.follows.kept[rank] if start.follows else None
            load = Load(settings, own, placement, self._routes, start.has_worked, keeper, kept)
            channel.send(replace(load, is_tight=start.is_tight))
        cuts = self._cut(workers, model) if workers.size > 1 else Cuts()
        devices = self._gather(workers, Opened)
        self._could_offload = any(device.could_offload for device in devices)
        limits = step_limits(settings, model, devices, self._tell_once)
        workers.group.send_to_all(limits)
        costs = self._gather(workers, Costs)
        capacity, spare_bytes = self._fit(limits, costs)
        if not start.follows:
            machines = len({rank.machine for rank in launcher.ranks})
            tiers = choose_tiers(start, model, limits, capacity, costs, machines)
            capacity = replace(capacity, tiers=tiers)
        workers.group.send_to_all(capacity)
        loaded = self._gather(workers, Loaded)
        require_unchanged(model.stamps)  # while they were being read
        infos, routes = [reply.worker for reply in loaded], self._routes
        if start.follows:
            return workers, replace(start.follows, workers=infos, life=start.life)
        all_kept = [reply.kept for reply in loaded if reply.kept]
        return workers, Ready(
            capacity,
            infos,
            start.life,
            self._results,
            routes,
            loaded[0].draft_costs,
            all_kept if len(all_kept) == len(loaded) else [],
            spare_bytes,
            cuts,
        )

    def _cut(self, workers: Workers, model: Model) -> Cuts:
        start, devices = self._start, self._gather(workers, Opened)
        limits = step_limits(start.settings, model, devices, self._tell_once)

        def measure() -> list[Measured]:
            workers.group.send_to_all(Measure(limits))
            return self._gather(workers, Measured)

        cuts = agree_on_cuts(start, model.spec, limits, devices, measure, self._tell_once)
        workers.group.send_to_all(cuts)
        return cuts

    def _fit(self, limits: StepLimits, costs: list[Costs]) -> tuple[Capacity, int]:
        """With the bytes that are left for a spare."""
        start, spare_bytes = self._start, 0
        if start.follows:
            return start.follows.capacity, start.follows.spare_bytes
        fit = partial(fit_pools, start.settings, limits, is_restart=start.has_worked)
        if start.settings.spare_worker and all(rank.spare_bytes for rank in costs):
            most = max(rank.spare_bytes for rank in costs)
            size = f"{most / 2**30:.1f} GiB"
            if reduced := beside_spare(costs, partial(fit, notify=lambda _: None)):
                costs, spare_bytes = reduced, most
                line = f"Leaving {size} for a spare worker. --no-spare-worker saves that."
            else:
                line = f"There is no room for a spare worker ({size}), so a restart starts one."
            if not (start.replica and reduced):
                self._tell_once(line)
        return fit(costs, notify=self._tell_once), spare_bytes

    def _stand_by(self, workers: Workers, ready: Ready, ledgers: list[Ledger]) -> Resume:
        self._front.send(Standby(ready.workers))
        while not (order := self._front.resume):
            self._turn(workers)
        self._front.resume = None
        workers.group.send_to_all(order)
        for ledger in () if order.is_trusted else ledgers:
            ledger.clear()
        self._gather(workers, Settled)
        return order

    def _choose_routes(self) -> Routes:
        start, notify = self._start, self._front.notify
        if len(self._facts) == 1:
            if start.settings.transport != "auto" and not (start.life or start.replica):
                transport = start.settings.transport
                notify(f"--transport {transport} is not needed. One rank has no links.")
            return {}
        routes, self._results = choose_routes(
            self._launcher, start.settings, self._facts, notify, start.advice
        )
        return routes

    def _start_workers(self, routes: Routes) -> Workers:
        self._stop_workers()
        self._workers = Workers(self._launcher, self._start.settings, routes)
        facts = self._gather(self._workers, DeviceFacts)
        if not environments_of(routes):  # verdicts are remembered under the user's own variables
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
