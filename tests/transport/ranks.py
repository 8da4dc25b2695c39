"""Ranks as threads of the test, joined by the real transports."""

import threading
from concurrent.futures import Future

import torch

from inspan.core.protocol.ranks import Placement, Rank, groups_of
from inspan.transport.links import Links

SECRET = b"s" * 32


class Store:
    """Stands in for the engine's."""

    def __init__(self):
        self.posted = {}
        self._changed = threading.Condition()

    def put(self, key, value):
        with self._changed:
            self.posted[key] = value
            self._changed.notify_all()

    def get(self, key, seconds):
        with self._changed:
            assert self._changed.wait_for(lambda: key in self.posted, 60), key
            return self.posted[key]


def placements(machines, tensor_size=None):
    ranks = tuple(Rank(machine, "host", "127.0.0.1", "lo", 0, 1) for machine in machines)
    return [Placement(rank, ranks, tensor_size or len(ranks), SECRET) for rank in range(len(ranks))]


def in_background(work, *args):
    future = Future()

    def run():
        try:
            with torch.inference_mode():  # as in a worker
                future.set_result(work(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def together(work, *each):
    futures = [in_background(work, *args) for args in zip(*each, strict=True)]
    return [future.result(120) for future in futures]


def joined(route, machines, tensor_size=None):
    """`route` is that of every group, or a dict with one for each."""
    board, cpu = Store(), torch.device("cpu")
    groups = groups_of(len(machines), tensor_size or len(machines))
    routes = route if isinstance(route, dict) else dict.fromkeys(groups, route)
    return together(lambda at: Links(routes, at, cpu, board), placements(machines, tensor_size))
