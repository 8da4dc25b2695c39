"""A wire through shared memory.

The memory has no name, so it takes no room in /dev/shm and cannot outlive its processes. Slots
change hands by POSIX semaphores, which order memory on every processor; plain flags would do
that only on x86.
"""

import ctypes
import mmap
import os
import socket
import time

from inspan.keeper.drivers import new_memory
from inspan.transport.wires.wire import has_hung_up, peer_lost

_SLOTS = 8
_SLOT_BYTES = 256 << 10
_SEMAPHORE_BYTES = 128  # each on cache lines of its own
_RING_BYTES = mmap.PAGESIZE + _SLOTS * _SLOT_BYTES
_libc = ctypes.PyDLL(None)  # keeps the GIL, for calls that never block
_take, _give = _libc.sem_trywait, _libc.sem_post
_take_by = ctypes.CDLL(None).sem_timedwait


def send_memory(connection: socket.socket, descriptor: int) -> None:
    socket.send_fds(connection, [b"m"], [descriptor])


def receive_memory(connection: socket.socket, peer: int) -> int:
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
    if not descriptors:
        raise peer_lost(peer)
    return descriptors[0]


class _Ring:
    """One direction, as one end sees it."""

    def __init__(self, memory: memoryview) -> None:
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.free = ctypes.c_void_p(address)
        self.filled = ctypes.c_void_p(address + _SEMAPHORE_BYTES)
        self.slots = [
            memory[start : start + _SLOT_BYTES]
            for start in range(mmap.PAGESIZE, _RING_BYTES, _SLOT_BYTES)
        ]
        self.turn = 0


class ShmWire:
    """`connection` is a Unix socket. It carries the memory, and then serves as the sign of life."""

    def __init__(self, connection: socket.socket, peer: int, leads: bool) -> None:
        descriptor = new_memory(2 * _RING_BYTES) if leads else receive_memory(connection, peer)
        memory = memoryview(mmap.mmap(descriptor, 0))
        rings = [_Ring(memory[:_RING_BYTES]), _Ring(memory[_RING_BYTES:])]
        if leads:
            for ring in rings:
                _libc.sem_init(ring.free, True, _SLOTS)
                _libc.sem_init(ring.filled, True, 0)
            send_memory(connection, descriptor)
        os.close(descriptor)
        connection.setblocking(False)
        self.peer = peer
        self._socket = connection
        self._outgoing, self._incoming = rings if leads else rings[::-1]

    def write(self, data: memoryview) -> int:
        ring = self._outgoing
        if _take(ring.free):
            return 0
        count = min(len(data), _SLOT_BYTES)
        ring.slots[ring.turn][:count] = data[:count]
        _give(ring.filled)
        ring.turn = (ring.turn + 1) % _SLOTS
        return count

    def read(self, into: memoryview) -> int:
        ring = self._incoming
        if _take(ring.filled):
            return 0
        count = min(len(into), _SLOT_BYTES)
        into[:count] = ring.slots[ring.turn][:count]
        _give(ring.free)
        ring.turn = (ring.turn + 1) % _SLOTS
        return count

    def wait(self, to_read: bool, seconds: float) -> None:
        semaphore = self._incoming.filled if to_read else self._outgoing.free
        until = divmod(time.time_ns() + int(seconds * 1e9), 10**9)
        if not _take_by(semaphore, (ctypes.c_long * 2)(*until)):
            _give(semaphore)

    def has_ended(self) -> bool:
        return has_hung_up(self._socket)
