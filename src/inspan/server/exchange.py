"""One HTTP request and its reply, directly over ASGI, since every streamed token passes here."""

import asyncio
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
from starlette.types import Receive, Scope, Send

from inspan.core.abandon import in_thread
from inspan.core.limits import Limits, which_limit
from inspan.server.backlog import Backlog, Upload, full
from inspan.server.body import Body, decode_body, parse_body
from inspan.server.errors import HttpError

_INLINE_BODY_BYTES = 2048  # about a millisecond of tokenising
_PIECE_BYTES = 1 << 16
_KEEP_ALIVE = {"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True}
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_STATUS_HEADERS: dict[int, list[tuple[bytes, bytes]]] = {
    HTTPStatus.UNAUTHORIZED: [(b"www-authenticate", b"Bearer")],
    HTTPStatus.TOO_MANY_REQUESTS: [(b"retry-after", b"1")],
}
_Result = TypeVar("_Result")
_Body = TypeVar("_Body", bound=Body)
_encode = msgspec.json.Encoder().encode


class ClientGone(Exception):
    pass


def data_event(value: object) -> bytes:
    return b"data: %b\n\n" % _encode(value)


def named_event(value: Mapping[str, Any]) -> bytes:
    """An event that is named after its `type`."""
    return b"event: %b\ndata: %b\n\n" % (value["type"].encode(), _encode(value))


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, limits: Limits) -> None:
        self.scope = scope
        self.owner = 0  # which API key it has
        self.body_bytes = 0
        self.is_streaming = False
        self._is_silent = self._has_ended = self._is_sending = False
        self._body = bytearray()
        self._fields: dict[str, Any] | None = None
        self._receive = receive
        self._send = send
        self._limits = limits

    async def read_body(self, backlog: Backlog) -> None:
        """The backlog then holds `body_bytes` for it."""
        seconds = self._limits.client_seconds
        announced = dict(self.scope["headers"]).get(b"content-length", b"")
        self._require_size(int(announced.strip().lstrip(b"0") or 0))
        with backlog.upload() as upload:
            reading = asyncio.create_task(self._read_body(backlog, upload))
            either = [reading, upload.evicted]
            await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if not (is_late := reading.cancel()):
            reading.result()
        if upload.evicted.done():
            raise full("newer bodies that are arriving", which_limit("queued_bytes"))
        if is_late:
            message = f"The body did not arrive in {seconds:g} s. {which_limit('client_seconds')}"
            raise HttpError(408, message)
        backlog.hold(len(upload.data))
        self._body, self.body_bytes = upload.data, len(upload.data)

    async def fields(self) -> dict[str, Any]:
        if self._fields is None:
            self._fields = await self.prepare(lambda: decode_body(self._body, self._limits))
            self._body = bytearray()
        return self._fields

    async def parse(self, body_type: type[_Body]) -> _Body:
        fields = await self.fields()
        return await self.prepare(lambda: parse_body(fields, body_type))

    async def disconnected(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def prepare(self, work: Callable[[], _Result], is_large: bool = False) -> _Result:
        """Run work that grows with the body: in a thread, if it could hold up other streams."""
        is_large |= self.body_bytes > _INLINE_BODY_BYTES
        return await in_thread(work) if is_large else work()

    async def send_json(self, value: object, status: int = 200) -> None:
        await self.send_bytes(_encode(value), b"application/json", status)

    async def send_bytes(self, body: bytes, content_type: bytes, status: int = 200) -> None:
        headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body))]
        headers += _STATUS_HEADERS.get(status, [])
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send_body(body, is_last=True)

    async def start_events(self) -> None:
        self.is_streaming = True
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})

    async def keep_alive(self) -> None:
        """Send a comment if a stream has been silent since the last call, as in a recovery."""
        was_silent, self._is_silent = self._is_silent, True
        if was_silent and self.is_streaming and not (self._has_ended or self._is_sending):
            await self._send(_KEEP_ALIVE)

    async def send_events(self, events: bytes, is_last: bool = False) -> None:
        self._is_silent, self._has_ended = False, is_last
        await self._send_body(events, is_last)

    async def _send_body(self, body: bytes, is_last: bool) -> None:
        """In pieces, so that the request lasts, and counts, for as long as its client reads."""
        self._is_sending = True
        for start in range(0, len(body) or 1, _PIECE_BYTES):
            end = start + _PIECE_BYTES
            piece = {"body": body[start:end], "more_body": end < len(body) or not is_last}
            await self._send({"type": "http.response.body", **piece})
        self._is_sending = False

    async def _read_body(self, backlog: Backlog, upload: Upload) -> None:
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientGone
            if piece := message.get("body"):
                self._require_size(len(upload.data) + len(piece))
                backlog.receive(upload, piece)
            if not message.get("more_body"):
                return

    def _require_size(self, size: int) -> None:
        if size > (most := self._limits.body_bytes):
            raise HttpError(413, f"The body has over {most:,} bytes. {which_limit('body_bytes')}")
