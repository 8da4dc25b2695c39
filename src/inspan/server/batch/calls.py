"""Giving a line to the route that its `url` names."""

import asyncio
from http import HTTPStatus

import msgspec
from starlette.types import Message

from inspan.core.errors import RequestError
from inspan.server.batch.journal import Outcome
from inspan.server.batch.lines import Call, Line
from inspan.server.catalog import Catalog
from inspan.server.endpoint import Endpoint
from inspan.server.errors import HttpError, RefusalLog
from inspan.server.openai import chat, completions
from inspan.server.openai.errors import send_error
from inspan.server.openai.responses import routes as responses
from inspan.server.pooling import embeddings, scoring

_ROUTES = (*chat.ROUTES, *completions.ROUTES, responses.CREATE, *embeddings.ROUTES, *scoring.ROUTES)
_RETRY_SECONDS = 0.25


class _LineRefusals(RefusalLog):
    """A full queue only makes a line wait, and would crowd the real refusals out of the log."""

    def note(self, path: str, error: HttpError) -> None:
        if error.status != HTTPStatus.TOO_MANY_REQUESTS:
            super().note(path, error)


class Caller:
    def __init__(self, catalog: Catalog) -> None:
        catalog.refusals = _LineRefusals()
        self._endpoints = {route.path: Endpoint(catalog, route, send_error) for route in _ROUTES}
        self._open_calls = self._served_calls = 0

    async def answer(self, line: Line) -> tuple[Outcome, bytes]:
        try:
            call = line.call()
            if call.url not in self._endpoints:
                known = ", ".join(self._endpoints)
                raise RequestError(f"The `url` of line {line.number} must be one of: {known}.")
        except RequestError as error:
            details = {"code": "invalid_request", "message": str(error)}
            return "failed", line.result(None, b"", details)
        status, body = await self._post_when_there_is_room(call)
        if status == HTTPStatus.OK:
            return "answered", line.result(status, body, None)
        return "failed", line.result(status, body, msgspec.json.decode(body)["error"])

    async def _post_when_there_is_room(self, call: Call) -> tuple[int, bytes]:
        while True:
            served = self._served_calls
            status, body = await self._post(call)
            if status != HTTPStatus.TOO_MANY_REQUESTS:
                self._served_calls += 1
                return status, body
            # The call that filled the queue may have ended while this one was being refused.
            if not self._open_calls and self._served_calls == served:
                return status, body
            await asyncio.sleep(_RETRY_SECONDS)

    async def _post(self, call: Call) -> tuple[int, bytes]:
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": bytes(call.body)})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        scope = {"type": "http", "path": call.url, "headers": [], "query_string": b""}
        self._open_calls += 1
        try:
            await self._endpoints[call.url](scope, incoming.get, send)
        finally:
            self._open_calls -= 1
        start, *pieces = sent
        return start["status"], b"".join(piece["body"] for piece in pieces)
