"""Work in a thread that may be given up once nobody waits for it."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")
_abandoned: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("abandoned")


async def in_thread(work: Callable[[], _Result]) -> _Result:
    """If this is cancelled, the work ends at its next `stop_if_abandoned`."""
    _abandoned.set(abandoned := threading.Event())
    try:
        return await asyncio.to_thread(work)
    finally:
        abandoned.set()
        _abandoned.set(threading.Event())


def stop_if_abandoned() -> None:
    """What it raises is no `Exception`, so nothing takes it for the work's own failure."""
    if (abandoned := _abandoned.get(None)) and abandoned.is_set():
        raise asyncio.CancelledError


def in_daemon_thread(work: Callable[[], _Result]) -> asyncio.Future[_Result]:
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
