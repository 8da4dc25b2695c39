"""A replica's keepers, one for each rank. They are the front's children, so engines may die."""

import asyncio
import os
import secrets
import socket
from collections.abc import Callable

from inspan.core.errors import Fault
from inspan.core.ipc.process import Child, activity
from inspan.core.protocol.keeping import KeeperAddress
from inspan.keeper.link import CACHE, WEIGHTS, KeeperLink, Listen

_WATCH_SECONDS = 2.0


class Keepers:
    """`on_loss` hears of the first that ends or freezes, with its pid."""

    def __init__(self, ranks: int, on_loss: Callable[[int], None]) -> None:
        self.addresses: list[KeeperAddress] = []
        self._children: list[Child[Fault]] = []
        self._on_loss = on_loss
        self._loop = asyncio.get_running_loop()
        self._is_open = True
        self._timer = self._loop.call_later(_WATCH_SECONDS, self._watch, set())
        for _ in range(ranks):
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind("")
                listener.listen()
                address = KeeperAddress(listener.getsockname(), os.getpid(), secrets.token_bytes())
                child: Child[Fault] = Child("inspan.keeper", Fault, fds=[listener.fileno()])
                child.channel.send(Listen(listener.fileno(), address.secret))
            self._loop.add_reader(child.channel.fileno(), on_loss, child.pid)
            self.addresses.append(address)
            self._children.append(child)

    @property
    def pids(self) -> list[int]:
        return [child.pid for child in self._children]

    def free_devices(self) -> None:
        """Keep only the named host memory. This blocks, and raises OSError."""
        for keeper in map(KeeperLink, self.addresses):
            keeper.drop(WEIGHTS)
            keeper.drop(CACHE)

    def hang_up(self) -> None:
        was_open, self._is_open = self._is_open, False
        self._timer.cancel()
        for child in self._children if was_open else ():
            self._loop.remove_reader(child.channel.fileno())
            child.kill()

    def reap(self) -> None:
        for child in self._children:
            child.stop(grace_seconds=0)

    def _watch(self, stopped_before: set[int]) -> None:
        """A keeper sends no pulse, and never wakes unless it is asked."""
        stopped = {pid for pid in self.pids if activity(pid) == "stopped"}
        self._timer = self._loop.call_later(_WATCH_SECONDS, self._watch, stopped)
        if frozen := stopped & stopped_before:
            self._on_loss(min(frozen))
