"""Finished responses, kept in a bounded memory until newer ones push them out."""

from collections.abc import Sequence
from typing import NamedTuple

from inspan.server.errors import HttpError

_MOST_BYTES = 256 << 20
_OVERHEAD_BYTES = 64  # of each bytes object


class Stored(NamedTuple):
    """All in JSON, whose size is known and which the garbage collector need not walk."""

    response: bytes
    history: bytes  # every message up to the response's end, so it needs no earlier response
    events: Sequence[bytes] = ()  # only of a stream in the background

    @property
    def size(self) -> int:
        pieces = (self.response, self.history, *self.events)
        return sum(len(piece) + _OVERHEAD_BYTES for piece in pieces)


class Store:
    """Changed only on the event loop. `get` is safe in any thread."""

    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self._stored: dict[str, Stored] = {}
        self._room = most_bytes

    def add(self, response_id: str, stored: Stored) -> None:
        self._stored[response_id] = stored
        self._room -= stored.size
        while self._room < 0:
            self._room += self._stored.pop(next(iter(self._stored))).size

    def get(self, response_id: str, param: str) -> Stored:
        if stored := self._stored.get(response_id):
            return stored
        raise HttpError(
            404,
            f"No response with the id {response_id[:80]!r} is stored. It may have had `store` "
            "false, been pushed out by newer ones, or be from before a restart.",
            param=param,
            code="response_not_found",
        )
