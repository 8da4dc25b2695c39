"""Calls to an OpenAI-compatible server. Every way that one can fail becomes an InspanError."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from inspan.cli.client.replies import Chunk, EventStream, ModelList, error_message
from inspan.cli.terminal import one_line
from inspan.core.errors import Cause, InspanError

_CONNECT_SECONDS = 30.0
_IDLE_CONNECTION_SECONDS = 2.0  # under uvicorn's 5, so that no request meets a closing connection
_ERROR_BYTES = 1 << 16
_CHECK_URL = "Check that the URL is that of an OpenAI-compatible API; most end in /v1."
_READ_LOG = "Look for the reason in the server's log."
_GIVE_KEY = "Give the server's key with --api-key."
_FIX_BY_STATUS = {
    400: "Change what the message names.",
    401: _GIVE_KEY,
    403: _GIVE_KEY,
    404: "Check the model's name, and the URL; most end in /v1.",
    429: "Send fewer requests at a time.",
    503: "Wait until the server is ready, or look in its log.",
}
_decode_chunk = msgspec.json.Decoder(Chunk).decode


@dataclass(frozen=True)
class Server:
    url: str
    api_key: str = field(repr=False)
    silence_seconds: float


class ApiClient:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_CONNECTION_SECONDS),
            headers={"Authorization": f"Bearer {server.api_key}"} if server.api_key else None,
            timeout=aiohttp.ClientTimeout(
                connect=_CONNECT_SECONDS,
                sock_read=server.silence_seconds,
            ),
        )

    async def __aenter__(self) -> "ApiClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def first_model(self) -> str:
        async with self._call("GET", "/models", None) as response:
            body = await response.read()
        try:
            return msgspec.json.decode(body, type=ModelList).data[0].id
        except (ValueError, msgspec.DecodeError, IndexError):
            seen = f"{self._server.url}/models lists no model: {error_message(body)}"
            raise _failed(seen, _CHECK_URL) from None

    async def stream(self, route: str, body: dict[str, Any], take: Callable[[Chunk], None]) -> None:
        """Hand each chunk of one reply to `take`. Cancelling hangs up, which stops the server."""
        events = EventStream()
        finished = False
        async with self._call("POST", route, {**body, "stream": True}) as response:
            if response.content_type != "text/event-stream":
                kind = one_line(response.content_type)
                raise _failed(f"The server answered with {kind}, not a stream.", _CHECK_URL)
            while received := await response.content.readany():
                for event in events.feed(received):
                    if event == b"[DONE]":
                        return
                    chunk = _read_chunk(event)
                    if chunk.choices and chunk.choices[0].finish_reason:
                        finished = True
                    take(chunk)
        if not finished:
            raise _failed("The stream ended in the middle of a reply.", _READ_LOG)

    @asynccontextmanager
    async def _call(
        self, method: str, route: str, body: dict[str, Any] | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self._server.url + route
        request = self._session.request(method, url, json=body, allow_redirects=False)
        try:
            # The session's own limit starts only once the server has taken the whole body.
            async with await asyncio.wait_for(request, self._server.silence_seconds) as response:
                if response.status != 200:
                    raise await _refusal(url, response)
                yield response
        except aiohttp.ClientConnectorError as error:
            raise InspanError(
                Cause.SERVER_UNREACHABLE,
                f"Cannot connect to {self._server.url}: {_connection_problem(error)}.",
                "Check the URL, or start a server with `inspan serve MODEL`.",
            ) from None
        except asyncio.TimeoutError:
            raise _failed(
                f"The server at {self._server.url} stayed silent for too long.",
                f"Look in its log, or raise --timeout from {self._server.silence_seconds:g}.",
            ) from None
        except (aiohttp.ClientResponseError, aiohttp.InvalidURL):
            raise _failed(f"{url} does not answer in HTTP.", _CHECK_URL) from None
        except aiohttp.ClientError:
            raise _failed("The connection broke before the reply ended.", _READ_LOG) from None


def _failed(seen: str, fix: str) -> InspanError:
    return InspanError(Cause.REQUEST_FAILED, seen, fix)


def _read_chunk(event: bytes) -> Chunk:
    try:
        chunk = _decode_chunk(event)
    except (ValueError, msgspec.DecodeError, RecursionError):
        seen = f"The server sent a chunk that is not in OpenAI's form: {error_message(event)}"
        raise _failed(seen, _CHECK_URL) from None
    if chunk.error:
        raise _failed(f"The server gave up on the reply: {error_message(event)}", _READ_LOG)
    return chunk


async def _refusal(url: str, response: aiohttp.ClientResponse) -> InspanError:
    if location := response.headers.get("Location"):
        return _failed(f"{url} redirects to {one_line(location)}.", "Use that address instead.")
    try:
        body = await response.content.readexactly(_ERROR_BYTES)
    except asyncio.IncompleteReadError as shorter:
        body = shorter.partial
    seen = f"{url} answered HTTP {response.status}: {error_message(body)}"
    return _failed(seen, _FIX_BY_STATUS.get(response.status, _READ_LOG))


def _connection_problem(error: aiohttp.ClientConnectorError) -> str:
    if isinstance(error, aiohttp.ClientSSLError):
        return one_line(str(error))
    if isinstance(error.os_error, ConnectionError) and error.errno:
        return os.strerror(error.errno)  # asyncio's own words are "Connect call failed"
    return one_line(error.strerror or str(error))
