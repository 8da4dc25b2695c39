"""Typed messages over a stream socket: a four-byte length, then MessagePack.

Sending never blocks, so two processes that both have much to say cannot deadlock, and a peer's
death shows at once as the end of the stream.
"""

import contextlib
import logging
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from inspan.core.deadline import Deadline

Incoming = TypeVar("Incoming")
_LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 16
_log = logging.getLogger(__name__)


class ChannelClosed(Exception):
    """The peer has gone, and all that it sent has been read."""


class Channel(Generic[Incoming]):
    def __init__(self, connection: socket.socket, incoming_type: Any) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming_type)
        self._inbox = bytearray()
        self._unread: deque[Incoming] = deque()
        self._outbox = bytearray()
        self._is_broken = False
        self._sending = threading.Lock()  # a heartbeat comes from another thread

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def has_unsent(self) -> bool:
        return bool(self._outbox)

    def send(self, message: msgspec.Struct) -> None:
        body = msgspec.msgpack.encode(message)
        with self._sending:
            self._outbox += _LENGTH.pack(len(body))
            self._outbox += body
        self.flush()

    def flush(self) -> None:
        """Write as much as the socket takes now."""
        with self._sending:
            try:
                while self._outbox:
                    del self._outbox[: self._socket.send(self._outbox)]
            except BlockingIOError:
                pass
            except OSError:
                self._outbox.clear()  # receive() reports the loss, after the peer's last words

    def receive(self) -> list[Incoming]:
        """The whole messages that have arrived, possibly none."""
        is_open = self._fill_inbox()
        messages = list(self._unread)
        self._unread.clear()
        while len(self._inbox) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._inbox)[0]
            if len(self._inbox) < end:
                break
            try:
                messages.append(self._decoder.decode(self._inbox[_LENGTH.size : end]))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                self._break_off(error)
                is_open = False
            del self._inbox[:end]
        if not is_open and not messages:
            raise ChannelClosed
        return messages

    def take(self, deadline: Deadline | None = None) -> Incoming:
        """Wait for the next message. No deadline is for a child, which its parent watches."""
        while not (messages := self.receive()):
            if deadline and deadline.passed:
                raise TimeoutError(str(deadline))
            wait([self], deadline.remaining if deadline else None)
        self._unread += messages[1:]
        return messages[0]

    def __iter__(self) -> Iterator[Incoming]:
        while True:
            yield self.take()

    def close(self) -> None:
        self._socket.close()

    def _break_off(self, error: Exception) -> None:
        """Nothing after a damaged frame can be trusted, so both ends see the other as gone."""
        _log.error("A message from another process cannot be read: %.300s", error)
        self._is_broken = True
        self._inbox.clear()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _fill_inbox(self) -> bool:
        if self._is_broken:
            return False
        try:
            while data := self._socket.recv(_READ_BYTES):
                self._inbox += data
                if len(data) < _READ_BYTES:
                    return True
        except BlockingIOError:
            return True
        except OSError:  # between machines, also a timeout or a lost route
            pass
        return False


def wait(channels: Sequence[Channel[Any]], seconds: float | None) -> None:
    """Sleep until a channel has input or room for its unsent output. None is for being idle."""
    poller = select.poll()  # select() refuses descriptors above 1023, which a busy server has
    for channel in channels:
        poller.register(channel, select.POLLIN | (select.POLLOUT if channel.has_unsent else 0))
    seconds = 0 if any(channel._unread for channel in channels) else seconds
    poller.poll(None if seconds is None else seconds * 1000)
    for channel in channels:
        channel.flush()
