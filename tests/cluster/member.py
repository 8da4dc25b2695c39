"""A stand-in for a worker. It meets the other ranks, and says what it finds on its host."""

import os
import socket
import sys

import msgspec

from inspan.core.ipc.channel import wait
from inspan.core.ipc.process import channel_to_parent, die_with_parent
from inspan.core.ipc.rendezvous import Put, Rendezvous
from inspan.core.protocol.ranks import Placement


class DeviceTaken(msgspec.Struct, tag=True):
    placement: Placement


class Findings(msgspec.Struct, tag=True):
    environ: dict[str, str]
    peers: list[str]


def greet_rank_zero(placement, board):
    """The addresses that the others call from, which shows that the ranks' addresses work."""
    if placement.rank:
        socket.create_connection((placement.ranks[0].address, int(board.get("port", 60)))).close()
        return []
    with socket.create_server((placement.own.address, 0)) as listener:
        board.put("port", b"%d" % listener.getsockname()[1])
        return [listener.accept()[1][0] for _ in placement.ranks[1:]]


def ignore_the_engine():
    while True:
        wait([], 60)


if __name__ == "__main__":
    die_with_parent()
    engine = channel_to_parent(DeviceTaken | Put)
    while not (orders := engine.receive()):
        wait([engine], 60)
    placement = orders[0].placement
    print(f"rank {placement.rank} has started", file=sys.stderr)
    peers = greet_rank_zero(placement, Rendezvous(engine, placement.rank, len(placement.ranks)))
    engine.send(Findings(dict(os.environ), peers))
    ignore_the_engine()
