"""A Front on its own thread, for callers that block, even inside a notebook's event loop."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from inspan.core.abandon import in_thread
from inspan.core.errors import Cause, InspanError
from inspan.core.settings import Settings
from inspan.front.display import progress_bars
from inspan.front.front import Front
from inspan.front.pooling.pooler import PoolingJob
from inspan.front.requests.admission import CheckedJob
from inspan.front.requests.completion import Delta, Generation

_Result = TypeVar("_Result")
_CLOSE_SECONDS = 30.0
_PARTS_AT_ONCE = 2  # so that the tokenizer has work while the other part holds the GIL


class BackgroundFront:
    def __init__(self, settings: Settings) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, name="inspan-front", daemon=True)
        self._thread.start()
        self._moving = asyncio.Lock()
        self.front = self._wait_for(_create(settings))
        try:
            self._wait_for(self.front.start())
        except BaseException:
            self.close()
            raise

    def run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        if self.front.failure.done():
            work.close()
            self.front.require_ready()
        return self._wait_for(work)

    def move(self, sleep_or_wake: Callable[[], Awaitable[None]]) -> None:
        """One at a time, and each to its end, even after a Ctrl-C."""

        async def in_turn() -> None:
            async with self._moving:
                await sleep_or_wake()

        async def shielded() -> None:
            await asyncio.shield(in_turn())

        self.run(shielded())

    async def complete(
        self, jobs: list[CheckedJob], show_progress: bool
    ) -> tuple[Generation, dict[int, Delta]]:
        """With each choice whole, by its index."""
        self._require_awake()
        with self.front.generate(jobs, streams=False) as generation:
            (wholes,) = await _await_all([generation], show_progress)
        return generation, wholes

    async def complete_parts(
        self, parts: Sequence[Callable[[], PoolingJob]], show_progress: bool
    ) -> list[tuple[PoolingJob, Generation]]:
        """Each part runs while the next are made. A refusal aborts those before it."""
        self._require_awake()
        started = []
        with contextlib.ExitStack() as stack:
            making: deque[asyncio.Future[PoolingJob]] = deque()
            stack.callback(_drop, making)
            for index in range(len(parts)):
                ahead = parts[index + len(making) : index + _PARTS_AT_ONCE]
                making.extend(asyncio.ensure_future(in_thread(part)) for part in ahead)
                job = await making.popleft()
                generation = stack.enter_context(self.front.generate([job.checked], streams=False))
                started.append((job, generation))
            await _await_all([generation for _, generation in started], show_progress)
        return started

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._loop.stop)
            if threading.current_thread() is not self._thread:  # where the collector may call this
                self._thread.join(_CLOSE_SECONDS)

    def _require_awake(self) -> None:
        if self.front.is_asleep:
            raise InspanError(Cause.NOT_READY, "The model is asleep.", "Call `wake_up` first.")

    def _wait_for(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this aborts the requests

    def _run_loop(self) -> None:
        self._loop.run_forever()
        self.front.close()
        if waiters := asyncio.all_tasks(self._loop):  # other threads' calls, which now fail
            self._loop.run_until_complete(asyncio.wait(waiters, timeout=_CLOSE_SECONDS))
        self._loop.close()


async def _await_all(generations: list[Generation], show_progress: bool) -> list[dict[int, Delta]]:
    bars, wholes = progress_bars(), [dict[int, Delta]() for _ in generations]
    with bars if show_progress and bars.console.is_terminal else contextlib.nullcontext():
        task = bars.add_task("Running", total=sum(len(one.completions) for one in generations))
        for generation, own in zip(generations, wholes, strict=True):
            async for deltas in generation.deltas():
                own.update((delta.index, delta) for delta in deltas)
                bars.advance(task, len(deltas))
    return wholes


def _drop(futures: Sequence[asyncio.Future[Any]]) -> None:
    for future in futures:
        if not (future.cancel() or future.cancelled()):
            future.exception()  # or asyncio would log a second refusal as lost


async def _create(settings: Settings) -> Front:
    return Front(settings)
