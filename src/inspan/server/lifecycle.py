"""A server's life: start the engine, answer while it loads, and end on a signal or a fault."""

import asyncio
import contextlib
import gc
import resource
import signal
import socket
import sys
import time

import uvloop

from inspan.core.settings import Settings
from inspan.front.front import Front
from inspan.server.listener import describe
from inspan.server.options import ServerOptions

_OPEN_FILES = 65535


def serve(settings: Settings, options: ServerOptions, listener: socket.socket) -> None:
    """Returns after Ctrl-C or SIGTERM, and raises after a fault. Either way, no process is left."""
    _allow_many_connections()
    uvloop.run(_serve(settings, options, listener))


async def _serve(settings: Settings, options: ServerOptions, listener: socket.socket) -> None:
    began = time.monotonic()
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)

    with contextlib.closing(Front(settings)) as front:
        # Imported only now, while the worker is busy importing torch.
        from inspan.server.app import create_app
        from inspan.server.http_server import serving

        async def run_engine() -> None:
            await front.start()
            gc.freeze()  # or each full collection would walk every module, and stall all streams
            seconds = time.monotonic() - began
            print(_ready_lines(front, options, listener, seconds), file=sys.stderr, flush=True)
            raise await asyncio.shield(front.failure)

        async with serving(create_app(front, options), listener):
            engine = asyncio.create_task(run_engine())
            stop = asyncio.create_task(signalled.wait())
            await asyncio.wait([engine, stop], return_when=asyncio.FIRST_COMPLETED)
            engine.cancel()
            front.close()  # before HTTP ends, so that open requests are told why
        if not engine.cancelled():
            engine.result()


def _ready_lines(
    front: Front, options: ServerOptions, listener: socket.socket, seconds: float
) -> str:
    worker, capacity = front.workers[0], front.capacity
    return (
        f"{options.model_names[0]} is on {worker.device_name} in {worker.dtype}, with a context of "
        f"{capacity.max_model_len:,} tokens and a cache of {capacity.pages * capacity.page_size:,}."
        f"\nReady in {seconds:.1f} s at {describe(listener)}"
    )


def _allow_many_connections() -> None:
    """Each client takes a descriptor, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
