"""The other ranks of the replica, while it starts."""

from typing import TypeVar

import msgspec

from inspan.core.heart import Heart
from inspan.core.rendezvous import Rendezvous

_Value = TypeVar("_Value", int, str)
_PATIENCE_SECONDS = 86400.0  # the engine's watchdog ends the wait if the slowest rank stalls


class Peers:
    def __init__(self, rendezvous: Rendezvous, heart: Heart) -> None:
        self._rendezvous = rendezvous
        self._heart = heart

    def share(self, topic: str, value: _Value) -> list[_Value]:
        """Every rank's value, once all have given one."""
        with self._heart.waiting():
            values = self._rendezvous.share(topic, msgspec.json.encode(value), _PATIENCE_SECONDS)
        return [msgspec.json.decode(encoded, type=type(value)) for encoded in values]

    def least(self, topic: str, value: int) -> int:
        return min(self.share(topic, value))

    def meet(self, topic: str) -> None:
        self.share(topic, 0)
