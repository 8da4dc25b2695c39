"""One copy of the model, with its engine and workers, as the front sees it."""

import asyncio
import time
from collections.abc import Callable
from typing import Literal

from inspan.core.errors import Cause, Fault
from inspan.core.messages import (
    Abort,
    EngineToFront,
    Incident,
    Model,
    Occupancy,
    Progress,
    Ready,
    Report,
    Start,
    Submit,
)
from inspan.core.request import Request, Sampling
from inspan.core.settings import Settings
from inspan.front.engine_link import EngineLink
from inspan.front.footprint import footprint

State = Literal["starting", "ready", "recovering", "failed"]
_BATCH_BYTES = 32 << 20
_START_SILENCE = 100.0  # importing a cluster's client holds the GIL
_CALM_SECONDS = 600.0  # an incident this long ago no longer counts against the budget
_LEAST_REQUEST = Request(-1, [0], 2, Sampling())  # only a second token shows that it decodes


class Replica:
    """`on_message` gets each of the engine's messages, once `state` reflects it.

    A Fault is the last: the replica could not start, or has used up its restarts.
    """

    def __init__(
        self, index: int, settings: Settings, on_message: Callable[["Replica", EngineToFront], None]
    ) -> None:
        self.index = index
        self.state: State = "starting"
        self.ready: Ready | None = None  # the latest, even if it has since broken down
        self.occupancy = Occupancy()
        self.progress: dict[str, Progress] = {}  # of the start under way, by phase
        self._settings = settings
        self._on_message = on_message
        self._model: Model | None = None
        self._restarts_in_a_row = 0
        self._last_incident = 0.0
        self._is_in_doubt = False
        self._next_step: asyncio.Future[bool] | None = None
        self._engine = self._start_engine()

    @property
    def engine_pid(self) -> int:
        return self._engine.pid

    @property
    def cache_share(self) -> float:
        """How much is in use of the fullest pool, which is the one that limits."""
        if self.state != "ready" or self.ready is None:
            return 0.0
        capacity, now = self.ready.capacity, self.occupancy
        pools = [
            (now.pages_used, capacity.pages),
            (now.window_pages_used, capacity.window_pages),
            (now.states_used, capacity.states),
        ]
        return max(used / size for used, size in pools if size)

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
        """A replica that gets work done between its restarts is not in an endless loop."""
        self._restarts_in_a_row = 0

    def note_failed_request(self) -> None:
        """One request is blamed for the restarts, but any might kill these workers.

        So it is not ready again until it has ended one of its own, and those restarts count.
        """
        self._restarts_in_a_row = 0
        self._is_in_doubt = True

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

    def _start_engine(self) -> EngineLink:
        engine = EngineLink(self._hear, self._replace_engine, self._start_patience)
        engine.send(Start(self._settings, self.index, has_worked=self.ready is not None))
        if self._model:
            engine.send(self._model)
        return engine

    @property
    def _start_patience(self) -> float:
        return max(self._settings.stall_timeout, _START_SILENCE)

    def _hear(self, message: EngineToFront) -> None:
        if isinstance(message, Report):
            self.occupancy = message.occupancy
            if message.stepped:
                self._end_probe(True)
            if self._is_in_doubt and any(o.finish_reason or o.fault for o in message.outputs):
                assert self.ready
                self._is_in_doubt = False
                self.note_ended_request()
                self._hear(self.ready)
        elif isinstance(message, Progress):
            self.progress[message.phase] = message
        elif isinstance(message, Ready) and self._is_in_doubt:
            self.ready = message
            self.submit([_LEAST_REQUEST])
            return
        elif isinstance(message, Ready):
            self.state, self.ready = "ready", message
            self._engine.patience = self._settings.stall_timeout
        elif isinstance(message, Incident):
            self._break_down(message)
            return
        elif isinstance(message, Fault):
            self.hang_up()
            if self.ready and message.cause == Cause.INTERNAL_ERROR:
                self.reap()
                self._replace_engine(
                    Incident(cause=message.cause, seen=message.seen, fix=message.fix)
                )
                return
        self._on_message(self, message)

    def _replace_engine(self, incident: Incident) -> None:
        if self.ready is None:
            self._give_up(incident, "")
        elif self._break_down(incident):
            try:
                self._engine = self._start_engine()
            except OSError as error:
                self._give_up(incident, f" No other could be started: {error}.")

    def _break_down(self, incident: Incident) -> bool:
        """Whether it may start again."""
        if time.monotonic() - self._last_incident > _CALM_SECONDS:
            self._restarts_in_a_row = 0
        self._last_incident = time.monotonic()
        self.state = "recovering" if self.ready else "starting"
        self.occupancy, self.progress = Occupancy(), {}
        self._engine.patience = self._start_patience
        self._end_probe(False)
        restarts = self._restarts_in_a_row
        self._restarts_in_a_row += 1
        self._on_message(self, incident)
        may_restart = self._restarts_in_a_row <= self._settings.max_restarts
        if not may_restart:
            self._give_up(
                incident, f" Giving up after {restarts} restarts in a row (--max-restarts)."
            )
        return may_restart

    def _give_up(self, incident: Incident, why: str) -> None:
        self.hang_up()
        self._on_message(self, Fault(incident.cause, incident.seen + why, incident.fix))

    def _end_probe(self, stepped: bool) -> None:
        if self._next_step:
            self._next_step.set_result(stepped)
            self._next_step = None
