"""A process that copies one machine's slots of the board to the others', and theirs to it.

It is a process because the worker's GIL may be held for milliseconds while the GPU waits.
"""

import itertools
import mmap
import socket
import time

import msgspec
import numpy as np
from numpy.typing import NDArray

from inspan.core.ipc.channel import Channel
from inspan.core.ipc.process import run_child
from inspan.core.protocol.ranks import TransportName
from inspan.transport.wires.board import HEADER_WORDS, LENGTH_WORD, SLOT_WORDS
from inspan.transport.wires.bootstrap import ARRIVAL_SECONDS, network_wire
from inspan.transport.wires.wire import doze, exchange, nap_after

_NUMBERS = 1 << 32


class Remote(msgspec.Struct, frozen=True):
    """Another machine's relay."""

    descriptor: int
    rank: int
    island: list[int]  # the group ranks that share its board


class Orders(msgspec.Struct, frozen=True, tag=True):
    transport: TransportName
    board_descriptor: int
    island: list[int]
    remotes: list[Remote]


class Relaying(msgspec.Struct, frozen=True, tag=True):
    pass


class _Relay:
    def __init__(self, orders: Orders) -> None:
        memory = mmap.mmap(orders.board_descriptor, 0)
        self._board = np.frombuffer(memory, np.uint64).reshape(-1, 2, SLOT_WORDS)
        self._island = orders.island
        self._remotes = []
        for remote in orders.remotes:
            connection = socket.socket(fileno=remote.descriptor)
            connection.settimeout(ARRIVAL_SECONDS)
            wire = network_wire(orders.transport, connection, remote.rank)
            self._remotes.append((wire, remote.island))

    def carry(self, number: int) -> None:
        """Ufuncs touch the board, as they move whole words. A plain copy may split one."""
        slots, tag = self._board[:, number % 2], np.uint64(number << 32)
        first = slots[self._island[0]]
        length = int(_awaited(first[LENGTH_WORD : LENGTH_WORD + 1], tag)[0])
        messages = slots[:, HEADER_WORDS : HEADER_WORDS + length]
        ours = np.empty((len(self._island), length), np.uint32)
        for row, rank in zip(ours, self._island, strict=True):
            row[:] = _awaited(messages[rank], tag)
        theirs = [np.empty((len(island), length), np.uint32) for _, island in self._remotes]
        arrivals = list(zip(self._remotes, theirs, strict=True))
        exchange(
            [(wire, ours.data.cast("B")) for wire, _ in self._remotes],
            [(wire, rows.data.cast("B")) for (wire, _), rows in arrivals],
        )
        for (_, island), rows in arrivals:
            for rank, row in zip(island, rows, strict=True):
                np.bitwise_or(row, tag, out=messages[rank], dtype=np.uint64)


def _awaited(words: NDArray[np.uint64], tag: np.uint64) -> NDArray[np.uint64]:
    """Their contents, once all bear the tag. An idle server waits here, until it ends."""
    since = time.monotonic()
    while True:
        if int(words[-1]) >> 32 == int(tag) >> 32:
            contents = words ^ tag
            if contents.max() < _NUMBERS:
                return contents
        doze(nap_after(time.monotonic() - since))


def _serve(worker: Channel[Orders]) -> None:
    relay = _Relay(worker.take())
    worker.send(Relaying())
    for number in itertools.count(1):
        relay.carry(number % _NUMBERS)


if __name__ == "__main__":
    run_child("The relay", Orders, _serve)
