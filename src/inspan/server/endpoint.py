"""What surrounds every handler: reading the body, finding the model, a disconnect, and failure."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from starlette.types import Receive, Scope, Send

from inspan.server.access import OPEN_PATHS
from inspan.server.body import Body, parse_body
from inspan.server.catalog import Catalog
from inspan.server.errors import HttpError, as_http_error
from inspan.server.exchange import ClientGone, Exchange
from inspan.server.service import Service

Handler = Callable[[Service, Exchange], Coroutine[Any, Any, None]]
ErrorSender = Callable[[Exchange, HttpError], Coroutine[Any, Any, None]]
_KEEP_ALIVE_SECONDS = 2.0


class Route(NamedTuple):
    """If `body` has a field `model`, the handler gets that model's service, and else the first."""

    method: str
    path: str
    handler: Handler  # its docstring describes the route in /openapi.json
    body: type[Body] | None = None  # the handler parses it. With none, a body is thrown away


class _Named(Body, kw_only=True):
    model: str = ""


class Endpoint:
    """An ASGI application. A disconnect cancels the handler, which aborts what it has started."""

    def __init__(self, catalog: Catalog, route: Route, send_error: ErrorSender) -> None:
        self._catalog = catalog
        self._route = route
        self._send_error = send_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._catalog.limits)
        try:
            if self._route.path not in OPEN_PATHS:
                exchange.owner = self._catalog.access.owner(scope)
            if self._route.body:
                await exchange.read_body(self._catalog.backlog)
            await self._handle_while_connected(exchange)
        except Exception as error:
            if not isinstance(error, ClientGone):
                failure = as_http_error(error)
                self._catalog.refusals.note(scope["path"], failure)
                await self._send_error(exchange, failure)
            # The frames hold the body, and through a task the error: a cycle that would linger.
            error.__traceback__ = None
        finally:
            self._catalog.backlog.release(exchange.body_bytes)

    async def _handle(self, exchange: Exchange) -> None:
        service = self._catalog.services[0]
        if self._route.body and "model" in self._route.body.__struct_fields__:
            named = parse_body({"model": (await exchange.fields()).get("model")}, _Named)
            service = self._catalog.find_ready(named.model)
        await self._route.handler(service, exchange)

    async def _handle_while_connected(self, exchange: Exchange) -> None:
        work = asyncio.create_task(self._handle(exchange))
        watch = asyncio.create_task(exchange.disconnected())
        try:
            while not (work.done() or watch.done()):
                await exchange.keep_alive()
                await asyncio.wait(
                    [work, watch], timeout=_KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
            if work.done():
                work.result()
        finally:
            work.cancel()
            watch.cancel()
