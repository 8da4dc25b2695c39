"""A server's life: start the engine, answer while it loads, and end on a signal or a fault."""

import asyncio
import contextlib
import gc
import signal
import socket
import time
from collections.abc import Callable

import uvloop

from inspan.core.deadline import Deadline
from inspan.core.ipc.process import allow_many_connections
from inspan.core.settings import Settings
from inspan.front.display import tell
from inspan.front.front import Front
from inspan.scheduler.sizing import describe_pools
from inspan.server.listener import describe, is_on_loopback
from inspan.server.options import ServerOptions

_POLL_SECONDS = 0.05


def serve(settings: Settings, options: ServerOptions, listener: socket.socket) -> None:
    """Returns after a signal, and raises after a fault. Either way, no process is left."""
    allow_many_connections()
    uvloop.run(_serve(settings, options, listener))


async def _serve(settings: Settings, options: ServerOptions, listener: socket.socket) -> None:
    began = time.monotonic()
    signals: asyncio.Queue[int] = asyncio.Queue()
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # as it is under nohup
    for number in (signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * hangs_up):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)

    with contextlib.closing(Front(settings)) as front:
        # Imported only now, while the worker is busy importing torch.
        from inspan.server.app import create_app
        from inspan.server.catalog import Catalog
        from inspan.server.chat.formats import unknown_format_notice
        from inspan.server.http_server import serving

        async def run_engine() -> None:
            await front.start()
            if notice := await asyncio.to_thread(unknown_format_notice, front.model, options):
                tell(notice)
            gc.freeze()  # or each full collection would walk every module, and stall all streams
            seconds = time.monotonic() - began
            tell(_ready_lines(front, options, listener, seconds))
            raise await asyncio.shield(front.failure)

        app = create_app(Catalog([front], [options], is_on_loopback(listener)))
        patience = settings.request_limits.client_seconds
        async with serving(app, listener, options.tls, patience) as open_replies:
            engine = asyncio.create_task(run_engine())
            stop = asyncio.create_task(
                _wait_for_stop(front, open_replies, signals, options.shutdown_timeout)
            )
            await asyncio.wait([engine, stop], return_when=asyncio.FIRST_COMPLETED)
            engine.cancel()
            front.stop()  # before HTTP ends, so that open requests are told why
        if not engine.cancelled():
            engine.result()


async def _wait_for_stop(
    front: Front, open_replies: Callable[[], int], signals: asyncio.Queue[int], seconds: float
) -> None:
    """Ctrl-C stops at once. The other signals first let open requests end and be read."""

    def unfinished() -> int:
        return max(front.open_requests, open_replies())  # one in the background has no client

    if await signals.get() == signal.SIGINT or not unfinished():
        return
    front.refuse_new_requests()
    tell(f"Waiting up to {seconds:g} s for {unfinished()} open requests. Signal again to stop now.")
    deadline = Deadline("open requests", seconds)
    while unfinished() and not deadline.passed:
        if not signals.empty() and signals.get_nowait() != signal.SIGHUP:  # a terminal sends two
            break
        await asyncio.sleep(_POLL_SECONDS)
    if unfinished():
        tell(f"Cutting off {unfinished()} requests. --shutdown-timeout sets how long they get.")


def _ready_lines(
    front: Front, options: ServerOptions, listener: socket.socket, seconds: float
) -> str:
    readies = [replica.ready for replica in front.replicas if replica.ready]
    workers = [worker for ready in readies for worker in ready.workers]
    devices, capacity = workers[0].device_name, front.capacity
    if len(workers) > 1:
        joined = "" if readies[0].transport == "none" else f", joined by {readies[0].transport}"
        devices = f"{len(workers)} ranks ({devices}{joined})"
    return (
        f"{options.model_names[0]} is on {devices} in {workers[0].dtype}, with a context "
        f"of {capacity.max_model_len:,} tokens and a cache of "
        f"{describe_pools(capacity)}."
        f"\nReady in {seconds:.1f} s at {describe(listener, options)}"
    )
