"""Uvicorn on the running event loop, with its signals and its ending left to us."""

import asyncio
import contextlib
import re
import socket
import ssl
from collections.abc import AsyncIterator, Iterator

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from inspan.server.listener import BACKLOG

# Longer than clients keep an idle connection, so that none reuses one just as it closes.
_KEEP_ALIVE_SECONDS = 120
_LAST_REPLIES_SECONDS = 1.0
_SHUTDOWN_SECONDS = 5
_HTTP2_OFFER = re.compile(rb"\r\nupgrade(?=: *h2c\r\n)", re.IGNORECASE)  # never part of valid JSON


class _Protocol(HttpToolsProtocol):
    """Java's client offers HTTP/2 with each request, and httptools would then drop the body."""

    def data_received(self, data: bytes) -> None:
        super().data_received(_HTTP2_OFFER.sub(b"\r\nignored", data))


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping = asyncio.Event()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        await self.stopping.wait()  # uvicorn's own wakes ten times a second


@contextlib.asynccontextmanager
async def serving(
    app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None
) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        http=_Protocol,
        ws="none",
        lifespan="off",
        backlog=BACKLOG,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    config.load()
    config.ssl = tls
    server = _Server(config)
    running = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.stopping.set()
        await asyncio.wait([running], timeout=_LAST_REPLIES_SECONDS)
        for connection in list(server.server_state.connections):  # clients that have stalled
            connection.transport.abort()
        await running
