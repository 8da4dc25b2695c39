"""Uvicorn on the running event loop, with its signals and its ending left to us."""

import asyncio
import contextlib
import functools
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterator

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from inspan.server.connection import Connection
from inspan.server.listener import BACKLOG

# Longer than clients keep an idle connection, so that none reuses one just as it closes.
_KEEP_ALIVE_SECONDS = 120
_LAST_REPLIES_SECONDS = 1.0
_SHUTDOWN_SECONDS = 5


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
    app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None, client_seconds: float
) -> AsyncIterator[Callable[[], int]]:
    """Yields what counts the replies that have not all been sent."""
    connections: set[Connection] = set()

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        finally:
            scope["state"].pop("connection").note_answer()

    config = uvicorn.Config(
        answer,
        http=functools.partial(Connection, AutoHTTPProtocol, client_seconds, connections),  # type: ignore[arg-type]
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
        yield lambda: sum(connection.is_answering for connection in connections)
    finally:
        server.stopping.set()
        await asyncio.wait([running], timeout=_LAST_REPLIES_SECONDS)
        for connection in list(connections):  # clients that have stalled
            connection.transport.abort()
        await running
