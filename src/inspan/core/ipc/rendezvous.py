"""A key-value store where ranks find each other. The engine keeps it, so it needs no port."""

from typing import Any

import msgspec

from inspan.core.deadline import Deadline
from inspan.core.errors import Cause, InspanError
from inspan.core.ipc.channel import Channel


class Put(msgspec.Struct, frozen=True, tag=True):
    key: str
    value: bytes


class Get(msgspec.Struct, frozen=True, tag=True):
    """Answered with the key's Put, as soon as there is one."""

    key: str


class Rendezvous:
    """A rank's side. The engine must send it nothing else while it is in use."""

    def __init__(self, engine: Channel[Any], rank: int, size: int) -> None:
        self._engine = engine
        self._rank = rank
        self._size = size

    def put(self, key: str, value: bytes) -> None:
        self._engine.send(Put(key, value))

    def get(self, key: str, seconds: float) -> bytes:
        deadline = Deadline(f"another rank to post {key!r}", seconds)
        self._engine.send(Get(key))
        try:
            answer: Put = self._engine.take(deadline)
        except TimeoutError:
            fix = "Look in the log for what that rank was doing, and run `inspan doctor`."
            raise InspanError(
                Cause.PEER_UNREACHABLE, f"Rank {self._rank} {deadline}.", fix
            ) from None
        return answer.value

    def share(self, topic: str, value: bytes, seconds: float) -> list[bytes]:
        """Every rank's value, in order. All ranks call this, once for each topic."""
        self.put(f"{topic}/{self._rank}", value)
        return [self.get(f"{topic}/{rank}", seconds) for rank in range(self._size)]
