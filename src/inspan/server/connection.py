"""One client's connection, with a deadline for each thing that the client must do."""

import asyncio
import re
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MOST_HEADER_BYTES = 1 << 16
_GRACE_SECONDS = 2.0  # in which a late body gets its 408
_LINGER_SECONDS = 1.5  # some clients read a refusal only if they could send all their body
_HTTP2_OFFER = re.compile(rb"\r\nupgrade(?=: *h2c\r\n)", re.IGNORECASE)  # never part of valid JSON


class Connection(HttpToolsProtocol):
    """Uvicorn's own waits for ever on a client that stops, and takes headers of any size."""

    def __init__(self, patience: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._patience = patience
        self._arrival: asyncio.TimerHandle | None = None
        self._reading: asyncio.TimerHandle | None = None
        self._framing_bytes = 0  # since the last that were a body's

    @property
    def is_answering(self) -> bool:
        """Whether it has a whole request, whose reply has not all left this process."""
        is_working = self.cycle and not (self.cycle.response_complete or self.cycle.more_body)
        return bool(is_working or self.transport.get_write_buffer_size())

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._arrival, self._reading):
            if timer:
                timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._expect_request()
        self._framing_bytes += len(data)
        # Java's client offers HTTP/2 with each request, and httptools would then drop the body.
        super().data_received(_HTTP2_OFFER.sub(b"\r\nignored", data))
        if self._framing_bytes > _MOST_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than {_MOST_HEADER_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        self._expect_request()
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._framing_bytes = 0
        if self._arrival:
            self._arrival.cancel()
            self._arrival = None
        if self.cycle.response_complete:  # answered early, so uvicorn has no timer for it
            self._expect_request()
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._expect_reading()
        if self._arrival and self.cycle.response_complete and self.cycle.more_body:
            self._arrival.cancel()
            self._arrival = self.loop.call_later(_LINGER_SECONDS, self._give_up)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._expect_reading()

    def _expect_request(self) -> None:
        if self._arrival is None:
            self._arrival = self.loop.call_later(self._patience + _GRACE_SECONDS, self._give_up)

    def _give_up(self) -> None:
        """Unless an earlier request is still being answered, as after a stray line end."""
        self._arrival = None
        if self.cycle and not self.cycle.response_complete and not self.cycle.more_body:
            self._expect_request()
        else:
            self.transport.abort()

    def _expect_reading(self) -> None:
        if self._reading:
            self._reading.cancel()
        if unsent := self.transport.get_write_buffer_size():
            self._reading = self.loop.call_later(self._patience, self._check_reading, unsent)

    def _check_reading(self, unsent: int) -> None:
        """A slow reader is no fault. While one takes nothing, nothing more is written for it."""
        if self.transport.get_write_buffer_size() == unsent:
            self.transport.abort()
        else:
            self._expect_reading()
