"""A batch's life: load the models, answer the lines that have no result, and write the output."""

import asyncio
import contextlib
import signal
from collections import Counter
from collections.abc import Iterator, Sequence

import uvloop

from inspan.core.abandon import in_thread
from inspan.core.settings import Settings
from inspan.front.display import progress_bars, tell
from inspan.server.batch.journal import Journal, Outcome
from inspan.server.batch.lines import Line, Lines
from inspan.server.lifecycle import new_loader, stop_signals
from inspan.server.options import ServerOptions

Models = Sequence[tuple[Settings, ServerOptions]]
_REPORT_SECONDS = 5.0
_LINES_A_SLOT = 2  # so that one is waiting whenever a slot comes free


class Batch:
    def __init__(self, lines: Lines, journal: Journal) -> None:
        self._lines = lines
        self._journal = journal
        self.outcomes = Counter[Outcome](answered=sum(map(self._is_answered, lines.keys)))
        self._bars = progress_bars()
        self._bar = self._bars.add_task("Lines", total=len(lines.keys))

    def run(self, models: Models) -> None:
        """A signal raises KeyboardInterrupt. However it ends, no process is left."""
        if self.outcomes.total():
            tell(f"Going on from {self._journal.path}. {self.describe()}")
        try:
            if self.outcomes.total() < len(self._lines.keys):
                uvloop.run(self._run(models))
        except BaseException as error:
            if self.outcomes.total():
                tell(f"Stopped. {self.describe()} The same command goes on from there.")
            if isinstance(error, asyncio.CancelledError):
                raise KeyboardInterrupt from None
            raise
        self._journal.publish(self._lines.keys)

    def describe(self) -> str:
        done, failed = self.outcomes.total(), self.outcomes["failed"]
        return f"{done:,} of {len(self._lines.keys):,} lines are done, and {failed:,} failed."

    def _is_answered(self, key: str) -> bool:
        """A line that failed in an earlier run is tried again, since the cause may be gone."""
        place = self._journal.places.get(key)
        return place is not None and place.outcome == "answered"

    async def _run(self, models: Models) -> None:
        signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
        for number in stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
        with contextlib.closing(new_loader(models)) as loader:
            # Imported only now, while the worker is busy importing torch.
            from inspan.server.batch.calls import Caller
            from inspan.server.catalog import Catalog

            caller = Caller(Catalog(loader, [own for _, own in models], is_on_loopback=True))
            # The loader hears of a lone model's failure later than its requests do.
            failure = loader.residents[0].front.failure if len(models) == 1 else loader.failure

            async def answer_each(lines: Iterator[Line]) -> None:
                for line in lines:
                    outcome, result = await caller.answer(line)
                    if failure.done():
                        return
                    self._journal.add(line.key, outcome, result)
                    self.outcomes[outcome] += 1
                    self._bars.advance(self._bar)

            async def answer_all() -> None:
                await loader.start()
                left = (line for line in self._lines if not self._is_answered(line.key))
                slots = sum(own.max_num_seqs * own.data_parallel_size for own, _ in models)
                callers = [answer_each(left) for _ in range(_LINES_A_SLOT * slots)]
                await self._report_until(asyncio.gather(*callers))
                if failure.done():
                    raise failure.result()

            work, stop = asyncio.create_task(answer_all()), asyncio.create_task(signals.get())
            await asyncio.wait([work, stop], return_when=asyncio.FIRST_COMPLETED)
            for task in (work, stop):
                task.cancel()
            await asyncio.wait([work, stop])
            loader.stop()
            work.result()

    async def _report_until(self, ended: "asyncio.Future[list[None]]") -> None:
        """A bar in a terminal, and lines in a log."""
        is_terminal = self._bars.console.is_terminal
        self._bars.update(self._bar, completed=self.outcomes.total())
        try:
            with self._bars if is_terminal else contextlib.nullcontext():
                while not ended.done():
                    if not is_terminal:
                        tell(self.describe())
                    await in_thread(self._journal.sync)
                    await asyncio.wait([ended], timeout=_REPORT_SECONDS)
            ended.result()
        finally:
            ended.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await ended
