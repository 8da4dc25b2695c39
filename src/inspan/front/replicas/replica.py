"""One copy of the model, with its engine and workers, as the front sees it."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from inspan.core.errors import Fault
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
    Start,
    Submit,
)
from inspan.core.protocol.request import Request, Sampling
from inspan.core.settings import Settings
from inspan.front.replicas.engine_link import EngineLink
from inspan.front.replicas.recovery import Decision, History, decide
from inspan.front.requests.admission import footprint

State = Literal["starting", "ready", "recovering", "failed"]
_BATCH_BYTES = 32 << 20
_PROOF = Request(-1, [0], 2, Sampling())  # only a second token shows that it decodes


class Recovery(NamedTuple):
    incident: Incident
    decision: Decision


Event = Progress | Notice | Ready | Report | Recovery | Fault


class Replica:
    """Carries out what `decide` says. `on_event` hears of everything once `state` reflects it.

    starting ─Ready─▶ ready ─Incident─▶ recovering ─Ready─▶ ready. From any state, a Fault ends it.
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
        self._history = History(settings)
        self._life = 0
        self._on_event = on_event
        self._strikes_on = strikes_on
        self._model: Model | None = None
        self._next_step: asyncio.Future[bool] | None = None
        self._start_engine()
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

    def hang_up(self) -> None:
        self.state = "failed"
        self._end_probe(False)
        self._engine.hang_up()

    def reap(self) -> None:
        """Blocks until the processes have ended."""
        self._engine.reap()

    def _start_engine(self) -> None:
        self._engine = EngineLink(self._hear, self._history.settings.stall_timeout)
        if self._model:
            self._engine.send(self._model)

    def _start_workers(self) -> None:
        known = self._history
        self._engine.send(
            Start(known.settings, self.index, self._life, known.has_worked, known.advice)
        )
        self._life += 1

    def _hear(self, message: EngineToFront) -> None:
        match message:
            case Report():
                self._on_report(message)
            case Ready():
                self.ready = message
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
        self.state = "recovering" if history.has_worked else "starting"
        self.occupancy, self.progress = Occupancy(), {}
        self._end_probe(False)
        if history.has_worked or not decision.gives_up:  # a start that fails says so only once
            self._on_event(self, Recovery(incident, decision))
        ending = ""
        if not decision.gives_up:
            try:
                if not self._engine.is_open:
                    self._start_engine()
                self._start_workers()
                return
            except OSError as error:
                ending = f" No other engine could be started: {error}."
        elif history.has_worked and history.restarts > history.settings.max_restarts:
            ending = f" Giving up after {history.restarts - 1} restarts in a row (--max-restarts)."
        self._fail(Fault(incident.cause, incident.seen + ending, incident.fix))

    def _fail(self, fault: Fault) -> None:
        self.hang_up()
        self._on_event(self, fault)

    def _end_probe(self, stepped: bool) -> None:
        if self._next_step:
            self._next_step.set_result(stepped)
            self._next_step = None
