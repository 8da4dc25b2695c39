"""The processes of a replica's ranks, which start together and end together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic

import msgspec

from inspan.core.ipc.channel import Channel, ChannelClosed, Incoming
from inspan.core.ipc.rendezvous import Get, Put
from inspan.core.protocol.ranks import Placement
from inspan.engine.launcher import Environments, Launcher


@dataclass(eq=False)
class RankLost(Exception):
    rank: int


class RankGroup(Generic[Incoming]):
    """Also keeps the store through which the ranks find each other."""

    def __init__(
        self, launcher: Launcher, module: str, incoming_type: Any, envs: Environments
    ) -> None:
        self.ranks = launcher.ranks
        self.processes = launcher.start(module, incoming_type | Put | Get, envs)
        self.channels: list[Channel[Any]] = [process.channel for process in self.processes]
        self._launcher = launcher
        self._store: dict[str, Put] = {}
        self._askers: defaultdict[str, list[int]] = defaultdict(list)

    def placement(self, rank: int, tensor_size: int) -> Placement:
        secret, timeout = self._launcher.secret, self._launcher.settings.stall_seconds
        return Placement(rank, self.ranks, tensor_size, secret, timeout)

    def describe(self, rank: int) -> str:
        return f"rank {rank} on {self.ranks[rank].host} (pid {self.processes[rank].pid})"

    def send_to_all(self, message: msgspec.Struct) -> None:
        for channel in self.channels:
            channel.send(message)

    def receive(self, ranks: Sequence[int] = ()) -> list[tuple[int, Incoming]]:
        """From `ranks`, or all, with the senders. Raises RankLost once none is left to read."""
        messages = []
        lost = []
        for rank in ranks or range(len(self.channels)):
            channel = self.channels[rank]
            try:
                messages += [(rank, m) for m in channel.receive() if not self._serve(rank, m)]
            except ChannelClosed:
                lost.append(rank)
        if lost and not messages:
            raise RankLost(lost[0])
        return messages

    def stop(self) -> list[str]:
        """Kill them all, and say how each ended."""
        for process in self.processes:
            process.kill()
        return [process.stop(grace_seconds=0) for process in self.processes]

    def _serve(self, rank: int, message: object) -> bool:
        if isinstance(message, Get):
            self._askers[message.key].append(rank)
        elif isinstance(message, Put):
            self._store[message.key] = message
        else:
            return False
        if message.key in self._store:
            for asker in self._askers.pop(message.key, ()):
                self.channels[asker].send(self._store[message.key])
        return True
