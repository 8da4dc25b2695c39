"""One client's connection, with a deadline for each thing that the client must do."""

import asyncio
import contextlib
import re
from collections.abc import Callable
from typing import Any, cast

import httptools

_MOST_HEADER_BYTES = 1 << 16
_GRACE_SECONDS = 2.0  # in which a late body gets its 408
_LINGER_SECONDS = 1.5  # some clients read a refusal only if they could send all their body
_HTTP2_OFFER = re.compile(rb"\r\nupgrade(?=: *h2c\r\n)", re.IGNORECASE)  # never part of valid JSON
_LONG_HEADERS = b"HTTP/1.1 400 The headers are over 64 KiB\r\nconnection: close\r\n\r\n"


class Connection(asyncio.Protocol):
    """Wraps uvicorn's protocol, which waits for ever on a client, and takes headers of any size.

    A parser of its own tells it where requests end, and the application calls `note_answer`.
    """

    transport: asyncio.Transport

    def __init__(
        self,
        protocol: Callable[..., asyncio.Protocol],
        patience: float,
        everyone: set["Connection"],
        **arguments: Any,
    ) -> None:
        self._http = protocol(**arguments | {"app_state": {"connection": self}})
        self._parser = httptools.HttpRequestParser(self)
        self._patience = patience
        self._everyone = everyone
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._unanswered = 0  # whole requests; -1 while one that was answered is still arriving
        self._framing_bytes = 0  # since the last that were a body's

    @property
    def is_answering(self) -> bool:
        """Whether it has a whole request, whose reply has not all left this process."""
        return self._unanswered > 0 or self.transport.get_write_buffer_size() > 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._everyone.add(self)
        self._http.connection_made(transport)
        self.on_message_begin()

    def connection_lost(self, exc: Exception | None) -> None:
        self._everyone.discard(self)
        for name in list(self._timers):
            self._cancel(name)
        self._http.connection_lost(exc)
        del self._http, self._parser  # which refer back to this

    def data_received(self, data: bytes) -> None:
        self.on_message_begin()
        self._framing_bytes += len(data)
        # Java's client offers HTTP/2 with each request, and httptools would then drop the body.
        data = _HTTP2_OFFER.sub(b"\r\nignored", data)
        with contextlib.suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._parser.feed_data(data)
        self._http.data_received(data)
        if self._framing_bytes > _MOST_HEADER_BYTES and not self.transport.is_closing():
            self.transport.write(_LONG_HEADERS)
            self.transport.close()

    def pause_writing(self) -> None:
        self._http.pause_writing()
        self._expect_reading()

    def resume_writing(self) -> None:
        self._http.resume_writing()
        self._expect_reading()

    def on_message_begin(self) -> None:
        if "arrival" not in self._timers:
            self._after("arrival", self._patience + _GRACE_SECONDS, self._give_up)

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0

    def on_message_complete(self) -> None:
        self._framing_bytes = 0
        self._unanswered += 1
        self._cancel("arrival")
        if not self._unanswered:  # answered early, so uvicorn has no timer for it
            self.on_message_begin()

    def note_answer(self) -> None:
        self._unanswered -= 1
        if self in self._everyone:
            self._expect_reading()
            if self._unanswered < 0:
                self._after("arrival", _LINGER_SECONDS, self._give_up)

    def _give_up(self) -> None:
        """Unless an earlier request is still being answered, as after a stray line end."""
        self._cancel("arrival")
        if self._unanswered > 0:
            self.on_message_begin()
        else:
            self.transport.abort()

    def _expect_reading(self, unsent_before: int | None = None) -> None:
        """A slow reader is no fault. While one takes nothing, nothing more is written for it."""
        self._cancel("reading")
        if (unsent := self.transport.get_write_buffer_size()) == unsent_before:
            self.transport.abort()
        elif unsent:
            self._after("reading", self._patience, lambda: self._expect_reading(unsent))

    def _after(self, name: str, seconds: float, action: Callable[[], None]) -> None:
        self._cancel(name)
        self._timers[name] = asyncio.get_running_loop().call_later(seconds, action)

    def _cancel(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()
