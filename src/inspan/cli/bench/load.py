"""Sending a workload and noting when each token arrives."""

import asyncio
import contextlib
import sys
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import uvloop

from inspan.cli.bench.workload import Workload
from inspan.cli.client.api import ApiClient, Server
from inspan.cli.client.replies import Chunk, Usage
from inspan.core.errors import Cause, Fault, InspanError
from inspan.core.ipc.process import allow_many_connections
from inspan.front.display import progress_bars


class Timeline:
    """One request, from the moment that it is sent."""

    def __init__(self) -> None:
        self.sent = self.ended = time.perf_counter()
        self.token_times = array("d")
        self.usage = Usage(prompt_tokens=0)

    def note(self, chunk: Chunk) -> None:
        self.ended = time.perf_counter()
        if chunk.usage:
            self.usage = chunk.usage
        if chunk.choices:
            choice = chunk.choices[0]
            # A token may have no text, but a bare role or finish reason is not a token.
            if choice.answer or choice.reasoning or not (choice.delta.role or choice.finish_reason):
                self.token_times.append(self.ended)


@dataclass
class Measurement:
    model: str
    completed: list[Timeline] = field(default_factory=list)
    failures: Counter[Fault] = field(default_factory=Counter)
    seconds: float = 0.0
    client_cpu_seconds: float = 0.0


def run_load(server: Server, model: str | None, workload: Workload, shows_bar: bool) -> Measurement:
    allow_many_connections()
    return uvloop.run(_warm_up_and_measure(server, model, workload, shows_bar))


async def _warm_up_and_measure(
    server: Server, model: str | None, workload: Workload, shows_bar: bool
) -> Measurement:
    async with ApiClient(server) as client:
        model = model or await client.first_model()
        load = _Load(client, workload, model)
        with _progress(workload.warm_ups + workload.requests, shows_bar) as advance:
            warm_up = await load.send([0.0] * workload.warm_ups, advance)
            for fault in warm_up.failures:
                raise InspanError(fault.cause, f"A warm-up request failed. {fault.seen}", fault.fix)
            return await load.send(workload.arrivals(), advance)


class _Load:
    def __init__(self, client: ApiClient, workload: Workload, model: str) -> None:
        self._client = client
        self._route = workload.route
        self._model = model
        self._bodies = workload.bodies(model)
        self._places = asyncio.Semaphore(workload.concurrency or sys.maxsize)

    async def send(self, arrivals: Iterable[float], advance: Callable[[], None]) -> Measurement:
        measurement = Measurement(self._model)
        start, cpu_start = time.perf_counter(), time.process_time()
        requests = []
        try:
            for due in arrivals:
                # Sleeps even when late, so that open streams are read while others are begun.
                await asyncio.sleep(start + due - time.perf_counter())
                await self._places.acquire()
                request = self._send_one(next(self._bodies), measurement, advance)
                requests.append(asyncio.create_task(request))
            await asyncio.gather(*requests)
        finally:
            for task in requests:
                task.cancel()
        measurement.seconds = time.perf_counter() - start
        measurement.client_cpu_seconds = time.process_time() - cpu_start
        return measurement

    async def _send_one(
        self, body: dict[str, Any], measurement: Measurement, advance: Callable[[], None]
    ) -> None:
        timeline = Timeline()
        try:
            await self._client.stream(self._route, body, timeline.note)
            if not timeline.usage.prompt_tokens:
                raise InspanError(
                    Cause.REQUEST_FAILED,
                    "The server sent no `usage`, so its tokens cannot be counted.",
                    "Use a server that honours stream_options.include_usage.",
                )
            measurement.completed.append(timeline)
        except InspanError as error:
            measurement.failures[Fault.of(error)] += 1
        finally:
            self._places.release()
            advance()


@contextlib.contextmanager
def _progress(total: int, is_shown: bool) -> Iterator[Callable[[], None]]:
    bars = progress_bars()
    task = bars.add_task("Requests", total=total)
    with bars if is_shown and bars.console.is_terminal else contextlib.nullcontext():
        yield lambda: bars.advance(task)
