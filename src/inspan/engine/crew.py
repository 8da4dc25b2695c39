"""The processes on a replica's seats, which start together and end together."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Generic

import msgspec

from inspan.core.channel import Channel, ChannelClosed, Incoming
from inspan.core.rendezvous import Get, Put
from inspan.core.seats import Placement
from inspan.engine.launcher import Launcher


class MemberLost(Exception):
    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        self.rank = rank


class Crew(Generic[Incoming]):
    """Also keeps the board on which its members find each other."""

    def __init__(
        self, launcher: Launcher, module: str, incoming_type: Any, env: Mapping[str, str]
    ) -> None:
        self.seats = launcher.seats
        self.members = launcher.start(module, incoming_type | Put | Get, env)
        self.channels: list[Channel[Any]] = [member.channel for member in self.members]
        self._launcher = launcher
        self._board: dict[str, Put] = {}
        self._askers: defaultdict[str, list[int]] = defaultdict(list)

    def placement(self, rank: int, tensor_size: int) -> Placement:
        launcher = self._launcher
        return Placement(rank, self.seats, tensor_size, launcher.secret, launcher.stall_timeout)

    def describe(self, rank: int) -> str:
        return f"rank {rank} on {self.seats[rank].host} (pid {self.members[rank].pid})"

    def send_to_all(self, message: msgspec.Struct) -> None:
        for channel in self.channels:
            channel.send(message)

    def receive(self) -> list[tuple[int, Incoming]]:
        """Messages with their senders' ranks. Raises MemberLost once no last words are left."""
        messages = []
        lost = []
        for rank, channel in enumerate(self.channels):
            try:
                messages += [(rank, m) for m in channel.receive() if not self._serve(rank, m)]
            except ChannelClosed:
                lost.append(rank)
        if lost and not messages:
            raise MemberLost(lost[0])
        return messages

    def stop(self) -> list[str]:
        """Kill them all, and say how each ended."""
        for member in self.members:
            member.kill()
        return [member.stop(grace_seconds=0) for member in self.members]

    def _serve(self, rank: int, message: object) -> bool:
        if isinstance(message, Get):
            self._askers[message.key].append(rank)
        elif isinstance(message, Put):
            self._board[message.key] = message
        else:
            return False
        if message.key in self._board:
            for asker in self._askers.pop(message.key, ()):
                self.channels[asker].send(self._board[message.key])
        return True
