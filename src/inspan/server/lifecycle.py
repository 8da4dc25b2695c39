"""A server's life: start the engine, answer while it loads, and end on a signal or a fault."""

import asyncio
import contextlib
import gc
import signal
import socket
import time
from collections.abc import Callable, Sequence

import uvloop

from inspan.core.deadline import Deadline
from inspan.core.ipc.process import allow_many_connections
from inspan.core.settings import Settings
from inspan.front.display import tell
from inspan.front.residency.loader import Loader, Rules
from inspan.server.listener import describe, is_on_loopback
from inspan.server.options import ServerOptions

_POLL_SECONDS = 0.05


def serve(models: Sequence[tuple[Settings, ServerOptions]], listener: socket.socket) -> None:
    """Returns after a signal, and raises after a fault. Either way, no process is left."""
    allow_many_connections()
    uvloop.run(_serve(models, listener))


def stop_signals() -> list[signal.Signals]:
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # as it is under nohup
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * hangs_up]


def new_loader(models: Sequence[tuple[Settings, ServerOptions]]) -> Loader:
    options = models[0][1]
    rules = Rules(
        options.max_loaded_models,
        options.idle_unload,
        options.model_wait_timeout,
        options.gpu_share_of_all,
    )
    return Loader([(own.model_names[0], settings) for settings, own in models], rules)


async def _serve(models: Sequence[tuple[Settings, ServerOptions]], listener: socket.socket) -> None:
    began = time.monotonic()
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)

    options = models[0][1]
    with contextlib.closing(new_loader(models)) as loader:
        # Imported only now, while the worker is busy importing torch.
        from inspan.server.app import create_app
        from inspan.server.catalog import Catalog
        from inspan.server.chat.formats import unknown_format_notice
        from inspan.server.http_server import serving

        catalog = Catalog(loader, [own for _, own in models], is_on_loopback(listener))

        async def run_engine() -> None:
            await loader.start()
            for one in catalog.services:
                found = one.front.model, one.options
                if notice := await asyncio.to_thread(unknown_format_notice, *found):
                    tell(f"{one.model_name}: {notice}" if len(models) > 1 else notice)
            gc.freeze()  # or each full collection would walk every module, and stall all streams
            tell(f"Ready in {time.monotonic() - began:.1f} s at {describe(listener, options)}")
            raise await asyncio.shield(loader.failure)

        app, patience = create_app(catalog), catalog.limits.client_seconds
        async with serving(app, listener, options.tls, patience) as open_replies:
            engine = asyncio.create_task(run_engine())
            stop = asyncio.create_task(
                _wait_for_stop(loader, open_replies, signals, options.shutdown_timeout)
            )
            await asyncio.wait([engine, stop], return_when=asyncio.FIRST_COMPLETED)
            engine.cancel()
            loader.stop()  # before HTTP ends, so that open requests are told why
        if not engine.cancelled():
            engine.result()


async def _wait_for_stop(
    loader: Loader, open_replies: Callable[[], int], signals: asyncio.Queue[int], seconds: float
) -> None:
    """Ctrl-C stops at once. The other signals first let open requests end and be read."""

    fronts = [resident.front for resident in loader.residents]

    def unfinished() -> int:  # a request in the background has no client
        return max(sum(front.open_requests for front in fronts), open_replies())

    if await signals.get() == signal.SIGINT or not unfinished():
        return
    for front in fronts:
        front.refuse_new_requests()
    tell(f"Waiting up to {seconds:g} s for {unfinished()} open requests. Signal again to stop now.")
    deadline = Deadline("open requests", seconds)
    while unfinished() and not deadline.passed:
        if not signals.empty() and signals.get_nowait() != signal.SIGHUP:  # a terminal sends two
            break
        await asyncio.sleep(_POLL_SECONDS)
    if unfinished():
        tell(f"Cutting off {unfinished()} requests. --shutdown-timeout sets how long they get.")
