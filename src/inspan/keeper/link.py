"""Asking a keeper. Each order is a connection of its own, so that the keeper has no state of it."""

import socket
import struct
from collections.abc import Sequence
from typing import Literal

import msgspec

from inspan.core.errors import Cause, InspanError
from inspan.core.protocol.keeping import KeeperAddress

# The first part of a name says what the memory holds.
WEIGHTS, CACHE, HOST = "weights/", "cache/", "host/"
TIER = f"{HOST}tier/"
_ANSWER_SECONDS = 20.0
_CREDENTIALS = struct.Struct("iII")
_Verb = Literal["put", "get", "drop"]


class Listen(msgspec.Struct, frozen=True, tag=True):
    """A keeper's one message from its parent."""

    listener: int
    secret: bytes


class Order(msgspec.Struct, frozen=True):
    secret: bytes
    verb: _Verb
    name: str


class KeeperLink:
    """Every method raises OSError if the keeper has gone or does not answer."""

    def __init__(self, address: KeeperAddress) -> None:
        self._address = address

    def put(self, name: str, descriptor: int) -> None:
        self._ask("put", name, [descriptor])

    def get(self, name: str) -> int | None:
        """A descriptor for the caller to close."""
        return next(iter(self._ask("get", name)), None)

    def drop(self, prefix: str) -> None:
        self._ask("drop", prefix)

    def _ask(self, verb: _Verb, name: str, descriptors: Sequence[int] = ()) -> list[int]:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
            line.settimeout(_ANSWER_SECONDS)
            line.connect(self._address.socket)
            if peer_of(line)[0] != self._address.owner:
                raise PermissionError("another process has taken the keeper's socket")
            order = msgspec.msgpack.encode(Order(self._address.secret, verb, name))
            socket.send_fds(line, [order], descriptors)
            answer, given, flags, _ = socket.recv_fds(line, 1, 1)
        if not answer or flags & socket.MSG_CTRUNC:
            raise ConnectionError(f"the keeper did not {verb} {name}")
        return given


def keeper_failed(error: OSError) -> InspanError:
    seen = f"Memory could not be shared with the keeper: {error}."
    return InspanError(Cause.KEEPER_FAILED, seen, "If it recurs, use --no-keeper.")


def peer_of(line: socket.socket) -> tuple[int, int]:
    """Its pid and uid."""
    credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(credentials)
    return pid, uid
