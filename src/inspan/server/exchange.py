"""One HTTP request and its reply, directly over ASGI, since every streamed token passes here."""

import asyncio
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
from starlette.types import Receive, Scope, Send

from inspan.server.errors import HttpError

MAX_BODY_BYTES = 32 << 20
_BODY_SECONDS = 300.0
_INLINE_BODY_BYTES = 2048  # about a millisecond of tokenising
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_Result = TypeVar("_Result")
_encode = msgspec.json.Encoder().encode


class ClientGone(Exception):
    pass


def data_event(value: object) -> bytes:
    return b"data: %b\n\n" % _encode(value)


def named_event(value: Mapping[str, Any]) -> bytes:
    """An event that is named after its `type`."""
    return b"event: %b\ndata: %b\n\n" % (value["type"].encode(), _encode(value))


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.body = bytearray()
        self.is_streaming = False
        self._is_silent = self._has_ended = False
        self._receive = receive
        self._send = send

    async def read_body(self) -> None:
        try:
            await asyncio.wait_for(self._read_body(), _BODY_SECONDS)
        except asyncio.TimeoutError:
            raise HttpError(408, f"The body did not arrive in {_BODY_SECONDS:g} s.") from None

    async def disconnected(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def prepare(self, work: Callable[[], _Result]) -> _Result:
        """Run work that grows with the body: in a thread, if it could hold up other streams."""
        return work() if len(self.body) <= _INLINE_BODY_BYTES else await asyncio.to_thread(work)

    async def send_json(self, value: object, status: int = 200) -> None:
        await self.send_bytes(_encode(value), b"application/json", status)

    async def send_bytes(self, body: bytes, content_type: bytes, status: int = 200) -> None:
        headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body))]
        if status == HTTPStatus.UNAUTHORIZED:
            headers.append((b"www-authenticate", b"Bearer"))
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    async def start_events(self) -> None:
        self.is_streaming = True
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})

    async def keep_alive(self) -> None:
        """Send a comment if a stream has been silent since the last call, as in a recovery."""
        was_silent, self._is_silent = self._is_silent, True
        if was_silent and self.is_streaming and not self._has_ended:
            await self.send_events(b": keep-alive\n\n")
            self._is_silent = True

    async def send_events(self, events: bytes, is_last: bool = False) -> None:
        self._is_silent, self._has_ended = False, is_last
        await self._send({"type": "http.response.body", "body": events, "more_body": not is_last})

    async def _read_body(self) -> None:
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientGone
            self.body += message.get("body", b"")
            if len(self.body) > MAX_BODY_BYTES:
                raise HttpError(400, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")
            if not message.get("more_body"):
                return
