"""A pipe to one peer, and moving messages over several at once."""

import ctypes
import socket
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from inspan.core.errors import Cause, InspanError

_YIELD_SECONDS = 2e-3
_NAP_SHARE = 1 / 20  # of the wait so far, which bounds what napping adds to any wait
_LONGEST_NAP_SECONDS = 5e-3
_yield_core = ctypes.CDLL(None).sched_yield  # os.sched_yield keeps the GIL


class Wire(Protocol):
    """Nothing here blocks. Each message must be read into a buffer of its own size."""

    def write(self, data: memoryview) -> int:
        """How many bytes it took, possibly none."""

    def read(self, into: memoryview) -> int:
        """How many bytes it gave, possibly none."""

    def has_ended(self) -> bool:
        """Whether the peer has gone. What it wrote before may still be unread."""

    @property
    def peer(self) -> int: ...


Transfer = tuple[Wire, memoryview]


def exchange(sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
    """Move all at once, so that ranks with much to tell each other cannot deadlock.

    A dead peer raises. The deadline for a frozen one is the engine's, which ends this process.
    """
    moves: list[tuple[Wire, Callable[[memoryview], int], memoryview]]
    moves = [(wire, wire.write, data) for wire, data in sends if data]
    moves += [(wire, wire.read, into) for wire, into in receives if into]
    idle_since = 0.0
    ended: list[Wire] = []
    while moves:
        unfinished = []
        for wire, move, rest in moves:
            if count := move(rest):
                idle_since = 0.0
            elif wire in ended:
                raise peer_lost(wire.peer)
            if count < len(rest):
                unfinished.append((wire, move, rest[count:] if count else rest))
        moves = unfinished
        if not idle_since:
            idle_since = time.monotonic()
        elif pause(idle_since):
            ended = [wire for wire, _, _ in moves if wire.has_ended()]


def pause(idle_since: float) -> bool:
    """Give way between two polls, the more so the longer the wait. Says whether it slept."""
    waited = time.monotonic() - idle_since
    if waited < _YIELD_SECONDS:
        _yield_core()
        return False
    time.sleep(min(waited * _NAP_SHARE, _LONGEST_NAP_SECONDS))
    return True


def has_hung_up(connection: socket.socket) -> bool:
    """For a socket that does not block."""
    try:
        return not connection.recv(1, socket.MSG_PEEK)
    except BlockingIOError:
        return False
    except OSError:
        return True


def peer_lost(peer: int) -> InspanError:
    return InspanError(
        Cause.PEER_UNREACHABLE,
        f"The link to rank {peer} has closed.",
        "Look in the log for how that rank ended, and check the network between the machines.",
    )
