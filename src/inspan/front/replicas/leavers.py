"""Waiting for processes to end, without holding up the event loop."""

import asyncio
import contextlib
import threading
from collections.abc import Iterable
from typing import Protocol

import psutil

from inspan.core.deadline import Deadline

_POLL_SECONDS = 0.005
_KILL_SECONDS = 10.0


class Leaver(Protocol):
    def hang_up(self) -> None: ...

    def reap(self) -> None:
        """Blocks for a bounded time."""


class Leavers:
    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []

    def add(self, leaver: Leaver) -> None:
        leaver.hang_up()
        thread = threading.Thread(target=leaver.reap, name="reaping", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    async def gone(self) -> None:
        while any(thread.is_alive() for thread in self._threads):
            await asyncio.sleep(_POLL_SECONDS)

    def join(self) -> None:
        for thread in self._threads:
            thread.join()


def processes(pids: Iterable[int]) -> list[psutil.Process]:
    """Unlike their pids, these never come to mean others."""
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            found.append(psutil.Process(pid))
    return found


async def fence(writers: list[psutil.Process]) -> bool:
    """Kill them, and say whether all have ended, and their GPUs' work with them."""
    for process in writers:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = Deadline("the old workers to end", _KILL_SECONDS)
    while not (have_ended := all(map(_has_ended, writers))) and not deadline.passed:
        await asyncio.sleep(_POLL_SECONDS)
    return have_ended


def _has_ended(process: psutil.Process) -> bool:
    """Its first thread may be a zombie while the last still closes the driver."""
    try:
        is_zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return is_zombie or not process.is_running()
    except psutil.NoSuchProcess:
        return True
