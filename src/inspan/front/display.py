"""Telling the user on stderr how start-up is going."""

import contextlib
import sys

from rich.console import Console
from rich.progress import BarColumn, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from inspan.core.protocol.messages import Progress


def tell(text: str) -> None:
    """A log on a full disk or a closed pipe must not interrupt a recovery or a drain."""
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def progress_bars() -> Bars:
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    console = Console(stderr=True, force_jupyter=False)
    return Bars(*columns, TimeElapsedColumn(), console=console, redirect_stdout=False)


class StartupDisplay:
    """Bars in a terminal. In a log, a line for each quarter of a phase."""

    def __init__(self) -> None:
        self._bars = progress_bars()
        self._tasks: dict[str, TaskID] = {}
        self._quarters: dict[str, int] = {}

    def progress(self, progress: Progress) -> None:
        phase, done, total = progress.phase, progress.done, max(progress.total, 1)
        if self._bars.console.is_terminal:
            if phase not in self._tasks:
                self._bars.start()
                self._tasks[phase] = self._bars.add_task(phase, total=total)
            self._bars.update(self._tasks[phase], completed=done, total=total)
        elif self._quarters.get(phase) != 4 * done // total:
            self._quarters[phase] = 4 * done // total
            tell(f"{phase}: {done / total:.0%}")

    def close(self) -> None:
        if self._tasks:
            self._bars.stop()
            self._tasks = {}
