"""Checks that need an RDMA device. scripts/rdma_guest.sh runs them over soft-RoCE.

    python -m tests.transport.rdma_checks ADDRESS_OF_THE_RDMA_INTERFACE

Neither torch nor pytest is imported, as that takes minutes under emulation.
"""

import mmap
import multiprocessing
import os
import resource
import signal
import sys
import time

import numpy as np

from inspan.core.errors import InspanError
from inspan.core.ipc.channel import wait
from inspan.core.ipc.process import Child
from inspan.core.protocol.ranks import Placement, Rank
from inspan.keeper.drivers import new_memory
from inspan.transport.wires import relay
from inspan.transport.wires.board import HEADER_WORDS, LENGTH_WORD, SLOT_WORDS, board_bytes
from inspan.transport.wires.bootstrap import Bootstrap, open_wire
from inspan.transport.wires.rdma import RdmaWire
from inspan.transport.wires.wire import exchange

SECONDS = 120
NOBODY = 65534


class Store:
    def __init__(self, posted):
        self.put, self._posted = posted.__setitem__, posted

    def get(self, key, seconds):
        while key not in self._posted:  # `run` has the deadline
            time.sleep(0.02)
        return self._posted[key]


def terms(rank, count):
    return (np.arange(count) % 251 * (rank + 1)).astype(np.float32)


def three_ranks_sum_correctly(bootstrap, rank):
    wires = [open_wire("rdma", bootstrap, (0, 1, 2), peer) for peer in range(3) if peer != rank]
    assert all(isinstance(wire, RdmaWire) for wire in wires)
    for count in (1, 2048, 16384, 16385, 1_000_003, *[300] * 40):
        own, theirs = terms(rank, count), np.empty((2, count), np.float32)
        exchange(
            [(wire, own.data.cast("B")) for wire in wires],
            [(wire, row.data.cast("B")) for wire, row in zip(wires, theirs, strict=True)],
        )
        assert np.array_equal(own + theirs.sum(0), terms(5, count))


def a_late_receiver_loses_nothing(bootstrap, rank):
    wire, sent = open_wire("rdma", bootstrap, (0, 1), 1 - rank), terms(0, 700_000)
    got = np.empty_like(sent)
    if rank == 0:
        exchange([(wire, sent.data.cast("B"))], [])
    else:
        time.sleep(3)
        exchange([], [(wire, got.data.cast("B"))])
        assert np.array_equal(got, sent)
    exchange([(wire, memoryview(b"done"))], [(wire, memoryview(bytearray(4)))])


def a_killed_peer_is_noticed(bootstrap, rank):
    wires = [open_wire("rdma", bootstrap, (0, 1, 2), peer) for peer in range(3) if peer != rank]
    if rank == 2:
        bootstrap.get("0"), bootstrap.get("1")
        os.kill(os.getpid(), signal.SIGKILL)
    bootstrap.put(str(rank), b"ready")
    transfer, start = [(wires[1], memoryview(bytearray(8 << 20)))], time.monotonic()
    error = raised(exchange, *((transfer, []) if rank == 0 else ([], transfer)))
    assert error.cause == "peer-unreachable" and "rank 2" in error.seen, error
    print(f"rank {rank} noticed after {time.monotonic() - start:.1f} s", flush=True)


def the_relay_carries_a_board(bootstrap, rank):
    descriptor, connection = new_memory(board_bytes(2)), bootstrap.socket_to(1 - rank, local=False)
    board = np.frombuffer(mmap.mmap(descriptor, 0), np.uint64).reshape(2, 2, SLOT_WORDS)
    child = Child(relay.__name__, relay.Relaying, fds=[descriptor, connection.fileno()])
    remote = relay.Remote(connection.fileno(), 1 - rank, [1 - rank])
    child.channel.send(relay.Orders("rdma", descriptor, [rank], [remote]))
    while not child.channel.receive():
        wait([child.channel], 1)
    for number, count in enumerate((1, 2048, 40_000, 5), start=1):
        words = [terms(r, count).astype(np.uint64) + (number << 32) for r in (0, 1)]
        slots = board[:, number % 2]
        slots[rank, LENGTH_WORD] = number << 32 | count
        slots[rank, HEADER_WORDS : HEADER_WORDS + count] = words[rank]
        while not np.array_equal(slots[:, HEADER_WORDS : HEADER_WORDS + count], words):
            time.sleep(0.01)
    bootstrap.put(str(rank), b"done")
    bootstrap.get(str(1 - rank))


def too_little_locked_memory_is_named(bootstrap, rank):
    connection = bootstrap.socket_to(1 - rank, local=False)

    resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
    os.setuid(NOBODY)  # root is exempt from the limit
    assert raised(RdmaWire, connection, 1 - rank).cause == "memlock-limit"


def raised(function, *arguments):
    try:
        function(*arguments)
    except InspanError as error:
        return error
    raise AssertionError("nothing was raised")


def run(check, address, expected_statuses):
    size, context = len(expected_statuses), multiprocessing.get_context("fork")
    ranks = tuple(Rank(machine, "guest", address, "wire", 0, 1) for machine in range(size))
    with context.Manager() as manager:
        board, secret = Store(manager.dict()), os.urandom(32)
        bootstraps = [
            Bootstrap(Placement(r, ranks, size, secret), board, "test") for r in range(size)
        ]
        processes = [
            context.Process(target=check, args=(bootstrap, rank), daemon=True)
            for rank, bootstrap in enumerate(bootstraps)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(SECONDS)
    assert [process.exitcode for process in processes] == expected_statuses, check.__name__
    print("ok:", check.__name__.replace("_", " "), flush=True)


if __name__ == "__main__":
    run(three_ranks_sum_correctly, sys.argv[1], [0, 0, 0])
    run(a_late_receiver_loses_nothing, sys.argv[1], [0, 0])
    run(a_killed_peer_is_noticed, sys.argv[1], [0, 0, -signal.SIGKILL])
    run(the_relay_carries_a_board, sys.argv[1], [0, 0])
    run(too_little_locked_memory_is_named, sys.argv[1], [0, 0])
