"""One copy of the model, with its engine and workers, as the front sees it."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Literal, NamedTuple

from msgspec.structs import replace

from inspan.core.errors import Fault
from inspan.core.protocol.keeping import Park, Resume
from inspan.core.protocol.messages import (
    Abort,
    EngineToFront,
    Incident,
    Model,
    Notice,
    Occupancy,
    Progress,
    Ready,
    Report,
    Standby,
    Start,
    Submit,
)
from inspan.core.protocol.request import Request, Sampling
from inspan.core.settings import Settings
from inspan.front.replicas.engine_link import EngineLink
from inspan.front.replicas.keeping import Keeping, distrust_disk
from inspan.front.replicas.recovery import Decision, History, decide
from inspan.front.requests.admission import footprint

State = Literal["starting", "ready", "recovering", "asleep", "failed"]
_BATCH_BYTES = 32 << 20
_PROOF = Request(-1, [0], 2, Sampling())  # only a second token shows that it decodes


class Recovery(NamedTuple):
    incident: Incident
    decision: Decision


Event = Progress | Notice | Ready | Report | Recovery | Fault


class Replica:
    """Carries out what `decide` says. `on_event` hears of everything once `state` reflects it.

    starting ─Ready─▶ ready ─Incident─▶ recovering ─Ready─▶ ready. From any state, a Fault ends it.
    ready ─sleep─▶ asleep ─wake─▶ starting.
    """

    def __init__(
        self,
        index: int,
        settings: Settings,
        on_event: Callable[["Replica", Event], None],
        strikes_on: Callable[["Replica"], Mapping[int, int]],
    ) -> None:
        self.index = index
        self.state: State = "starting"
        self.ready: Ready | None = None  # the latest, even if it has since broken down
        self.occupancy = Occupancy()
        self.progress: dict[str, Progress] = {}  # of the start under way, by phase
        self.keeping = Keeping(self._start_spare, self._notify)
        self._history = History(settings)
        self._is_trusted = True  # what the keepers hold, through the restarts since the last Ready
        self._ready_at = 0  # in nanoseconds
        self._restarting: asyncio.Task[None] | None = None
        self._parked: asyncio.Future[None] | None = None  # None if its workers do not wait
        self._life = 0
        self._on_event = on_event
        self._strikes_on = strikes_on
        self._model: Model | None = None
        self._next_step: asyncio.Future[bool] | None = None
        self._engine = self._start_engine(self._hear)
        self._start_workers()

    @property
    def engine_pid(self) -> int:
        return self._engine.pid

    @property
    def cache_share(self) -> float:
        """How much is in use of the fullest pool, which is the one that limits."""
        if self.state != "ready" or self.ready is None:
            return 0.0
        pools = zip(self.occupancy.used, self.ready.capacity.pools, strict=False)
        return max((used / pool.size for used, pool in pools), default=0.0)

    def load(self, model: Model) -> None:
        self._model = model
        self._engine.send(model)

    def submit(self, requests: list[Request]) -> None:
        """After a restart these are all that were open, which one message might not hold."""
        assert self.ready
        batch: list[Request] = []
        size = 0
        for request in requests:
            batch.append(request)
            size += footprint(request)
            if size >= _BATCH_BYTES or request is requests[-1]:
                self._engine.send(Submit(batch, self.ready.life))
                batch, size = [], 0

    def abort(self, request_ids: list[int]) -> None:
        self._engine.send(Abort(request_ids))

    def note_ended_request(self) -> None:
        self._history = self._history.after_request()

    def probe(self, request: Request) -> asyncio.Future[bool]:
        """True when any step ends, so that a long queue is no stall. False if it breaks down."""
        if self._next_step is None:
            self.submit([request])
            self._next_step = asyncio.get_running_loop().create_future()
            self._next_step.add_done_callback(lambda _: self.abort([request.id]))
        return self._next_step

    async def sleep(self, keeps_weights: bool) -> bool:
        """Free the devices, and keep what host memory has room for. False if it must be ended.

        One that is asleep may be told to give up its weights. Its cache's tier stays either way.
        """
        keeping, has_tiers = self.keeping, self.ready and self.ready.capacity.tiers
        is_sound = self.can_wake or (self.state == "ready" and keeping.can_pass_on())
        if not (is_sound and keeping.has_keepers and (keeps_weights or has_tiers)):
            return False
        was_ready, self.state, self.occupancy = self.state == "ready", "asleep", Occupancy()
        self._end_probe(False)
        keeping.spare.end()
        parks = was_ready and keeps_weights and keeping.may_park()
        if parks or (was_ready and has_tiers):
            self._parked = asyncio.get_running_loop().create_future()
            self._engine.send(Park(only_saves=not parks))
            await asyncio.shield(self._parked)  # the engine's watchdog bounds this
        if not parks:
            self._parked = None
            keeping.leavers.add(self._engine)
            await keeping.leavers.gone()
            await keeping.free_devices()
        keeping.holds = None
        await keeping.leavers.gone()
        return self.can_wake

    @property
    def can_wake(self) -> bool:
        return self.state == "asleep" and self.keeping.has_keepers

    def wake(self) -> None:
        """Parked workers that fail get one full start. As at a first one, its fault is final."""
        self.state, self.progress = "starting", {}
        self._history = replace(self._history, restarts=0, has_worked=bool(self._parked))
        if self._parked:
            self._engine.send(Resume())
        else:
            self._restart_in_full()

    def hang_up(self) -> None:
        self.state = "failed"
        self._end_probe(False)
        self._end_parking()
        self._restart_with(None)
        self._engine.hang_up()
        self.keeping.end()

    def reap(self) -> None:
        """Blocks until the processes have ended."""
        self.keeping.leavers.join()
        self._engine.reap()
        if self.ready:
            distrust_disk(self._history.settings, self.ready.capacity.tiers, self._distrusts_from)

    def _start_engine(self, on_message: Callable[[EngineToFront], None]) -> EngineLink:
        engine = EngineLink(on_message, self._history.settings.stall_timeout)
        if self._model:
            engine.send(self._model)
        return engine

    def _start_workers(self) -> None:
        self.keeping.open(self._history.settings)
        self._engine.send(self._next_start())

    def _start_spare(self, on_message: Callable[[EngineToFront], None]) -> EngineLink:
        engine = self._start_engine(on_message)
        engine.send(replace(self._next_start(), follows=self.keeping.holds))
        return engine

    def _next_start(self) -> Start:
        known, life, keepers = self._history, self._life, self.keeping.addresses
        self._life += 1
        start = Start(known.settings, self.index, life, known.has_worked, known.advice, keepers)
        start = replace(start, is_tight=known.is_tight)
        if not self.ready:
            return start
        cuts, tiers = self.ready.cuts, self.ready.capacity.tiers
        return replace(start, cuts=cuts, tiers=tiers, distrusts_from=self._distrusts_from)

    @property
    def _distrusts_from(self) -> int:
        return 0 if self._is_trusted else self._ready_at

    def _notify(self, text: str) -> None:
        self._on_event(self, Notice(text))

    def _hear(self, message: EngineToFront) -> None:
        match message:
            case Standby() if self.state == "asleep":
                self._end_parking()
            case Incident() | Fault() if self.state == "asleep":
                self._is_trusted &= isinstance(message, Incident) and message.is_contained
                self._notify(f"The sleeping model will be loaded anew. {message.seen}")
                self.hang_up()
                self.keeping.leavers.add(self._engine)
            case _ if self.state == "asleep":
                pass
            case Standby():
                self.keeping.note_writers(message.workers)
            case Report():
                self._on_report(message)
            case Ready():
                self.ready, self._is_trusted, self._ready_at = message, True, time.time_ns()
                self.keeping.note_ready(message)
                self._history = self._history.after_start(message.capacity.max_num_batched_tokens)
                if self._history.must_prove:
                    self.submit([_PROOF])
                else:
                    self._open(message)
            case Incident():
                self._recover(message)
            case Fault():
                self._fail(message)
            case Progress():
                self.progress[message.phase] = message
                self._on_event(self, message)
            case Notice():
                self._on_event(self, message)

    def _on_report(self, report: Report) -> None:
        self.occupancy = report.occupancy
        if report.stepped:
            self._end_probe(True)
        if self.state == "ready":
            self._on_event(self, report)
        elif self.ready and any(o.finish_reason or o.fault for o in report.outputs):  # the proof
            self.note_ended_request()
            self._open(self.ready)

    def _open(self, ready: Ready) -> None:
        self.state = "ready"
        self._on_event(self, ready)

    def _recover(self, incident: Incident) -> None:
        decision = decide(self._history, incident, self._strikes_on(self), time.monotonic())
        history = self._history = decision.history
        if self.state == "starting":
            self._history = replace(history, has_worked=False)
        # A spare that breaks down as it takes over casts doubt on the memory, unless it was killed.
        may_inherit = decision.inherits == "cache" or (
            decision.inherits == "weights" and self.state == "ready"
        )
        self._is_trusted &= decision.inherits == "cache"
        self.state = "recovering" if history.has_worked else "starting"
        self.occupancy, self.progress = Occupancy(), {}
        self._end_probe(False)
        if history.has_worked or not decision.gives_up:  # a start that fails says so only once
            self._on_event(self, Recovery(incident, decision))
        if decision.gives_up:
            is_spent = history.has_worked and history.restarts > history.settings.max_restarts
            ending = f" Giving up after {history.restarts - 1} restarts in a row (--max-restarts)."
            self._fail(Fault(incident.cause, incident.seen + ending * is_spent, incident.fix))
            return
        self._restart_with(None)
        with self._unless_out_of_processes(incident):
            if may_inherit and self.keeping.can_pass_on():
                self._promote_spare(incident)
            elif self.keeping.has_keepers or self.keeping.holds:
                self.keeping.end()
                self._restart_with(self._reload(incident))
            else:
                self._restart_in_full()

    def _promote_spare(self, incident: Incident) -> None:
        """Without one that is ready, the one that starts now is spared the loading."""
        fenced = self.keeping.fence()
        self.keeping.leavers.add(self._engine)
        spare, workers = self.keeping.spare.take()
        self._engine = spare or self._start_spare(self._hear)
        self._engine.on_message = self._hear
        self.keeping.note_writers(workers)
        self._restart_with(self._resume(fenced, incident))

    async def _resume(self, fenced: asyncio.Task[bool], incident: Incident) -> None:
        if await fenced:
            self._engine.send(Resume(self._is_trusted, self._distrusts_from))
            return
        self._notify("An old worker cannot be killed, and may still write to the kept memory.")
        self.keeping.leavers.add(self._engine)
        self.keeping.end()
        await self._reload(incident)

    async def _reload(self, incident: Incident) -> None:
        await self.keeping.leavers.gone()  # or their memory would count as taken
        with self._unless_out_of_processes(incident):
            self._restart_in_full()

    def _restart_in_full(self) -> None:
        if not self._engine.is_open:
            self._engine = self._start_engine(self._hear)
        self._start_workers()

    def _restart_with(self, steps: Coroutine[None, None, None] | None) -> None:
        """In place of any restart that is under way."""
        if self._restarting:
            self._restarting.cancel()
        self._restarting = asyncio.create_task(steps) if steps else None

    @contextlib.contextmanager
    def _unless_out_of_processes(self, incident: Incident) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            seen = f"{incident.seen} No other engine could be started: {error}."
            self._fail(Fault(incident.cause, seen, incident.fix))

    def _fail(self, fault: Fault) -> None:
        self.hang_up()
        self._on_event(self, fault)

    def _end_probe(self, stepped: bool) -> None:
        if self._next_step:
            self._next_step.set_result(stepped)
            self._next_step = None

    def _end_parking(self) -> None:
        if self._parked and not self._parked.done():
            self._parked.set_result(None)
