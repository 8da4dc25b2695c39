"""Finished responses, kept in a bounded memory until newer ones push them out."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from inspan.server.errors import HttpError

_MOST_BYTES = 256 << 20
_OVERHEAD_BYTES = 64  # of each bytes object


class Stored(NamedTuple):
    """All in JSON, whose size is known and which the garbage collector need not walk."""

    response: bytes
    history: bytes  # every message up to the response's end, so it needs no earlier response
    events: Sequence[bytes] = ()  # only of a stream in the background
    input: bytes = b"[]"  # the request's own items

    @property
    def size(self) -> int:
        pieces = (self.response, self.history, self.input, *self.events)
        return sum(len(piece) + _OVERHEAD_BYTES for piece in pieces)


class Store:
    """One API key's. Changed only on the event loop; `get` is safe in any thread.

    It shares the memory with its `peers`. The largest makes room, so no key empties another's.
    """

    def __init__(self, peers: Collection["Store"] = (), most_bytes: int = _MOST_BYTES) -> None:
        self._stored: dict[str, Stored] = {}
        self._size = 0
        self._peers = peers
        self._most_bytes = most_bytes

    def add(self, response_id: str, stored: Stored) -> None:
        self._stored[response_id] = stored
        self._size += stored.size
        stores = {self, *self._peers}
        while sum(store._size for store in stores) > self._most_bytes:
            largest = max(stores, key=lambda store: store._size)
            largest._size -= largest._stored.pop(next(iter(largest._stored))).size

    def delete(self, response_id: str) -> None:
        self._size -= self.get(response_id, "response_id").size
        del self._stored[response_id]

    def get(self, response_id: str, param: str) -> Stored:
        if stored := self._stored.get(response_id):
            return stored
        raise HttpError(
            404,
            f"No response with the id {response_id[:80]!r} is stored. It may have had `store` "
            "false or another API key, been pushed out by newer ones, or be from before a restart.",
            param=param,
            code="response_not_found",
        )
