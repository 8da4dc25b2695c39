"""A pipe to one peer, the plainest such, and moving messages over several at once."""

import ctypes
import select
import socket
import time
from collections.abc import Sequence
from typing import Protocol

from inspan.core.errors import Cause, InspanError

_SPIN_SECONDS = 2e-3  # waking takes 0.1 ms, and CPU ranks drift this far apart within a block
_TIME_SLICE_SECONDS = 1e-3
_CROWDED_SECONDS = 20e-3
_SHORTEST_SLEEP_SECONDS = 100e-6  # the kernel would oversleep a shorter one by half or more
_LONGEST_NAP_SECONDS = 5e-3
_yield_core = ctypes.CDLL(None).sched_yield  # os.sched_yield keeps the GIL


class Wire(Protocol):
    """Only `wait` blocks. Each message must be read into a buffer of its own size."""

    def write(self, data: memoryview) -> int:
        """How many bytes it took, possibly none."""

    def read(self, into: memoryview) -> int:
        """How many bytes it gave, possibly none."""

    def wait(self, to_read: bool, seconds: float) -> None:
        """Give up the core until there may be something to read, or room to write."""

    def has_ended(self) -> bool:
        """Whether the peer has gone. What it wrote before may still be unread."""

    @property
    def peer(self) -> int: ...


class _Core:
    """Spinning yields, since the peer may be waiting for this very core.

    If others want it too, a yield costs a whole time slice, whereas a sleeper is woken at once.
    """

    def __init__(self) -> None:
        self._crowded_until = 0.0

    def gave_way(self) -> bool:
        before = time.monotonic()
        if before < self._crowded_until:
            return False
        _yield_core()
        if (after := time.monotonic()) - before > _TIME_SLICE_SECONDS:
            self._crowded_until = after + _CROWDED_SECONDS
        return True


_core = _Core()
Transfer = tuple[Wire, memoryview]


def exchange(sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
    """Move all at once, so that ranks with much to tell each other cannot deadlock.

    A dead peer raises. The deadline for a frozen one is the engine's, which ends this process.
    """
    moves = [(wire, False, data) for wire, data in sends if data]
    moves += [(wire, True, into) for wire, into in receives if into]
    idle_since = 0.0
    ended: list[Wire] = []
    while moves:
        unfinished = []
        for wire, to_read, rest in moves:
            if count := wire.read(rest) if to_read else wire.write(rest):
                idle_since = 0.0
            elif wire in ended:
                raise peer_lost(wire.peer)
            if count < len(rest):
                unfinished.append((wire, to_read, rest[count:] if count else rest))
        moves = unfinished
        if not idle_since:
            idle_since = time.monotonic()
        elif (waited := time.monotonic() - idle_since) > _SPIN_SECONDS or not _core.gave_way():
            wire, to_read, _ = moves[-1]
            wire.wait(to_read, nap_after(max(waited, _TIME_SLICE_SECONDS)))
            if waited > _LONGEST_NAP_SECONDS:
                ended = [wire for wire, _, _ in moves if wire.has_ended()]


def nap_after(waited: float) -> float:
    """How long to leave it before the next poll: a share of the wait, so it adds little to any."""
    return min(waited / 20, _LONGEST_NAP_SECONDS)


def doze(seconds: float) -> None:
    """For waits that nothing can interrupt."""
    if seconds < _SHORTEST_SLEEP_SECONDS:
        _yield_core()
    else:
        time.sleep(seconds)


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


class TcpWire:
    def __init__(self, connection: socket.socket, peer: int) -> None:
        connection.setblocking(False)
        self.peer = peer
        self._socket = connection

    def write(self, data: memoryview) -> int:
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            raise peer_lost(self.peer) from None

    def read(self, into: memoryview) -> int:
        try:
            return self._socket.recv_into(into)
        except BlockingIOError:
            return 0
        except OSError:
            raise peer_lost(self.peer) from None

    def wait(self, to_read: bool, seconds: float) -> None:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN if to_read else select.POLLOUT)
        poller.poll(seconds * 1000)

    def has_ended(self) -> bool:
        return has_hung_up(self._socket)
