"""A second engine, whose workers map the keepers' memory and wait to take over."""

import asyncio
from collections.abc import Callable

from inspan.core.errors import Fault
from inspan.core.protocol.messages import EngineToFront, Incident, Standby, WorkerInfo
from inspan.front.replicas.engine_link import EngineLink
from inspan.front.replicas.leavers import Leavers

_DELAY_SECONDS = 0.5  # in which resumed requests have the machine to themselves
_MOST_FAILED_STARTS = 3


class Spare:
    """One that is lost is replaced. That is no incident, as no request notices."""

    def __init__(
        self,
        start: Callable[[Callable[[EngineToFront], None]], EngineLink],
        leavers: Leavers,
        notify: Callable[[str], None],
    ) -> None:
        self.engine: EngineLink | None = None
        self.workers: list[WorkerInfo] = []  # once it is ready
        self._start = start
        self._leavers = leavers
        self._notify = notify
        self._failed_starts = 0
        self._is_wanted = False
        self._coming: asyncio.Task[None] | None = None

    @property
    def is_ready(self) -> bool:
        return bool(self.workers and self.engine and self.engine.is_open)

    @property
    def state(self) -> str:
        return "ready" if self.is_ready else "starting" if self.engine or self._coming else "none"

    @property
    def has_given_up(self) -> bool:
        return self._failed_starts >= _MOST_FAILED_STARTS

    def provide(self) -> None:
        self._failed_starts = 0
        self._replace()

    def take(self) -> tuple[EngineLink | None, list[WorkerInfo]]:
        """The caller has it from now on, ready or not."""
        engine, workers = self.engine, self.workers
        if engine and engine.is_open:
            self.engine = None
        else:
            engine, workers = None, []
        self.end()
        return engine, workers

    def end(self) -> None:
        self.make_no_more()
        if self.engine:
            self._leavers.add(self.engine)
        self.engine, self.workers = None, []

    def make_no_more(self) -> None:
        self._is_wanted = False
        if self._coming:
            self._coming.cancel()
            self._coming = None

    def _replace(self) -> None:
        self.end()
        self._is_wanted = True
        self._coming = asyncio.create_task(self._come())

    async def _come(self) -> None:
        await asyncio.sleep(_DELAY_SECONDS)
        await self._leavers.gone()  # it needs their memory
        self._coming = None
        try:
            self.engine = self._start(self._hear)
        except OSError as error:
            self._lose(f"It could not be started: {error}.")

    def _hear(self, message: EngineToFront) -> None:
        if isinstance(message, Standby):
            self.workers, self._failed_starts = message.workers, 0
        elif isinstance(message, Incident | Fault):
            self._lose(f"[{message.cause}] {message.seen}")

    def _lose(self, why: str) -> None:
        self._failed_starts += not self.workers
        if self.has_given_up or not self._is_wanted:
            self.end()
            self._notify(f"Going on without a spare, so the next restart is a full one. {why}")
        else:
            self._replace()
            self._notify(f"Replacing the spare. {why}")
