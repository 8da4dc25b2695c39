"""The front: starts the engine, hands it requests, and routes what comes back."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Literal, TypeVar

from inspan.core.errors import Cause, Fault, InspanError
from inspan.core.messages import (
    Abort,
    Capacity,
    EngineToFront,
    Load,
    Notice,
    Occupancy,
    Progress,
    Ready,
    Report,
    Submit,
    WorkerInfo,
)
from inspan.core.settings import Settings
from inspan.front.admission import Admitter
from inspan.front.completion import Completion
from inspan.front.display import StartupDisplay
from inspan.front.engine_link import EngineLink
from inspan.front.generation import Generation
from inspan.front.params import SamplingParams
from inspan.front.served_model import ServedModel, open_model

State = Literal["starting", "ready", "failed"]
Job = tuple[Sequence[int], SamplingParams]
_Result = TypeVar("_Result")


class Front:
    """Lives on one event loop. `model` and `capacity` exist once `start` has returned."""

    model: ServedModel
    capacity: Capacity

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.state: State = "starting"
        self.workers: list[WorkerInfo] = []
        self.occupancy = Occupancy()
        loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[InspanError] = loop.create_future()
        self._ready: asyncio.Future[Ready] = loop.create_future()
        self._next_step: asyncio.Future[None] | None = None
        self._open: dict[int, tuple[Generation, Completion]] = {}
        self._display = StartupDisplay()
        self._engine = EngineLink(self._on_message)  # its imports overlap with finding the model

    async def start(self) -> None:
        """Returns once a real token has been made."""
        try:
            self.model = await self._unless_failed(
                _in_daemon_thread(lambda: open_model(self.settings, self._display.notice))
            )
            self._engine.send(Load(self.settings, str(self.model.folder), self.model.spec))
            ready = await self._unless_failed(self._ready)
            self.capacity, self.workers = ready.capacity, ready.workers
            self._admitter = Admitter(self.model, self.capacity.max_model_len, self.settings.seed)
            await self._unless_failed(self._probe())
        finally:
            self._display.close()
        self.state = "ready"

    def close(self) -> None:
        self._fail(InspanError(Cause.SHUT_DOWN, "Inspan has been shut down.", "Start it again."))

    def require_ready(self) -> None:
        if self.failure.done():
            raise Fault.of(self.failure.result()).error()  # a fresh one, with no old traceback
        if self.state != "ready":
            raise InspanError(
                Cause.NOT_READY, "The model is still loading.", "Wait until /health answers 200."
            )

    async def require_health(self, seconds: float) -> None:
        """Raises unless a step ends within the time."""
        self.require_ready()
        try:
            await asyncio.wait_for(self._unless_failed(self._probe()), seconds)
        except asyncio.TimeoutError:
            raise InspanError(
                Cause.WORKER_STALLED,
                f"The worker has ended no step in {seconds:g} s.",
                "If this lasts, look for a GPU fault in `dmesg`, and start again.",
            ) from None

    @contextlib.contextmanager
    def generate(self, jobs: Sequence[Job], streams: bool) -> Iterator[Generation]:
        """Starts all the jobs or none. Leaving the block aborts whatever has not ended."""
        self.require_ready()
        completions: list[Completion] = []
        for prompt, params in jobs:
            for request in self._admitter.admit(prompt, params):
                completion = Completion(len(completions), request, params, self.model.tokenizer)
                completions.append(completion)
        generation = Generation(completions, streams)
        for completion in completions:
            self._open[completion.request.id] = generation, completion
        self._engine.send(Submit([completion.request for completion in completions]))
        try:
            yield generation
        finally:
            ids = (completion.request.id for completion in completions)
            if unfinished := [id for id in ids if self._open.pop(id, None)]:
                self._engine.send(Abort(unfinished))

    def _probe(self) -> asyncio.Future[None]:
        """Done when any step ends, so that a long queue does not look like a stall."""
        if self._next_step is None:
            request = self._admitter.probe()
            self._engine.send(Submit([request]))
            self._next_step = asyncio.get_running_loop().create_future()
            self._next_step.add_done_callback(lambda _: self._engine.send(Abort([request.id])))
        return self._next_step

    async def _unless_failed(self, future: asyncio.Future[_Result]) -> _Result:
        either: list[asyncio.Future[Any]] = [future, self.failure]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self.failure.done():
            self.require_ready()
        return future.result()

    def _on_message(self, message: EngineToFront) -> None:
        if isinstance(message, Report):
            self._route(message)
        elif isinstance(message, Progress):
            self._display.progress(message)
        elif isinstance(message, Notice):
            self._display.notice(message.text)
        elif isinstance(message, Ready):
            self._ready.set_result(message)
        else:
            self._fail(message.error())

    def _route(self, report: Report) -> None:
        self.occupancy = report.occupancy
        if report.stepped and self._next_step:
            self._next_step.set_result(None)
            self._next_step = None
        stopped_by_text = []
        for output in report.outputs:
            entry = self._open.get(output.request_id)
            if entry is None:
                continue
            generation, completion = entry
            if output.fault:
                generation.fail(output.fault.error())
                continue
            completion.absorb(output)
            generation.note_change(completion)
            if completion.finish_reason:
                del self._open[output.request_id]
                if not output.finish_reason:
                    stopped_by_text.append(output.request_id)
        if stopped_by_text:
            self._engine.send(Abort(stopped_by_text))

    def _fail(self, error: InspanError) -> None:
        if not self.failure.done():
            self.state = "failed"
            self.failure.set_result(error)
            for generation, _ in self._open.values():
                generation.fail(error)
            self._open.clear()
            self._engine.stop()


def _in_daemon_thread(work: Callable[[], _Result]) -> asyncio.Future[_Result]:
    """An executor's thread would keep the process alive through a long download."""
    outcome: Future[_Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(outcome)
