"""Joining two ranks: sockets on which each proves that it holds the launch secret, and wires."""

import socket
from dataclasses import dataclass, replace

import msgspec

from inspan.core.deadline import Deadline
from inspan.core.errors import Cause, InspanError
from inspan.core.ipc.handshake import Invitation, SecretListener, dial
from inspan.core.ipc.rendezvous import Rendezvous
from inspan.core.protocol.ranks import Group, Placement, TransportName
from inspan.transport.wires.rdma import RdmaWire
from inspan.transport.wires.shm import ShmWire
from inspan.transport.wires.wire import TcpWire, Wire

ARRIVAL_SECONDS = 300.0  # ranks get here at their own pace
_TCP_OPTIONS = {  # a machine that loses power sends no reset, so ask after it
    socket.TCP_NODELAY: 1,
    socket.TCP_KEEPIDLE: 10,
    socket.TCP_KEEPINTVL: 5,
    socket.TCP_KEEPCNT: 4,
}


@dataclass(frozen=True)
class Bootstrap:
    """Ranks must call on their peers in ascending order, so that none waits in a circle."""

    placement: Placement
    rendezvous: Rendezvous
    topic: str

    def scoped(self, subtopic: str) -> "Bootstrap":
        return replace(self, topic=f"{self.topic}/{subtopic}")

    def put(self, key: str, value: bytes) -> None:
        self.rendezvous.put(f"{self.topic}/{key}", value)

    def get(self, key: str) -> bytes:
        return self.rendezvous.get(f"{self.topic}/{key}", ARRIVAL_SECONDS)

    def socket_to(self, peer: int, local: bool) -> socket.socket:
        """A Unix socket if `local`, else TCP. Its reads and writes time out."""
        rank = self.placement.rank
        try:
            connection = self._host(peer, local) if rank < peer else self._dial(peer)
        except OSError as error:
            ranks = self.placement.ranks
            raise InspanError(
                Cause.PEER_UNREACHABLE,
                f"Rank {rank} at {ranks[rank].address} cannot join rank {peer} at "
                f"{ranks[peer].address}: {error}.",
                "Allow TCP on all ports between the machines, and give containers the host's "
                "network. VLLM_HOST_IP chooses a machine's address.",
            ) from None
        if not local:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _TCP_OPTIONS.items():
                connection.setsockopt(socket.IPPROTO_TCP, option, value)
        connection.settimeout(ARRIVAL_SECONDS)
        return connection

    def _host(self, peer: int, local: bool) -> socket.socket:
        listener = SecretListener(
            None if local else self.placement.own.address, self.placement.secret
        )
        self.put(f"{self.placement.rank}-{peer}", msgspec.msgpack.encode(listener.invitation))
        return listener.accept(Deadline(f"rank {peer} to call", ARRIVAL_SECONDS))

    def _dial(self, peer: int) -> socket.socket:
        posted = self.get(f"{peer}-{self.placement.rank}")
        return dial(msgspec.msgpack.decode(posted, type=Invitation), self.placement.secret)


def shares_memory(
    transport: TransportName, placement: Placement, group: Group, a: int, b: int
) -> bool:
    """A network transport is for between machines, unless the group is on one."""
    machines = {rank: placement.ranks[rank].machine for rank in group}
    is_for_all = transport != "shm" and len(set(machines.values())) == 1
    return a == b or (machines[a] == machines[b] and not is_for_all)


def open_wire(transport: TransportName, bootstrap: Bootstrap, group: Group, peer: int) -> Wire:
    rank = bootstrap.placement.rank
    if shares_memory(transport, bootstrap.placement, group, rank, peer):
        return ShmWire(bootstrap.socket_to(peer, local=True), peer, leads=rank < peer)
    return network_wire(transport, bootstrap.socket_to(peer, local=False), peer)


def network_wire(transport: TransportName, connection: socket.socket, peer: int) -> Wire:
    return RdmaWire(connection, peer) if transport == "rdma" else TcpWire(connection, peer)
