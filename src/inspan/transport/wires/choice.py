"""Which kind of wire joins two ranks."""

import socket

from inspan.core.seats import Placement, TransportName
from inspan.transport.wires.meeting import Meeting
from inspan.transport.wires.rdma import RdmaWire
from inspan.transport.wires.shm import ShmWire
from inspan.transport.wires.tcp import TcpWire
from inspan.transport.wires.wire import Wire


def shares_memory(transport: TransportName, placement: Placement, a: int, b: int) -> bool:
    """A network transport is for between machines, unless there is only one."""
    machines = [seat.machine for seat in placement.seats]
    is_for_all = transport != "shm" and not placement.spans_machines
    return a == b or (machines[a] == machines[b] and not is_for_all)


def open_wire(transport: TransportName, meeting: Meeting, peer: int) -> Wire:
    rank = meeting.placement.rank
    if shares_memory(transport, meeting.placement, rank, peer):
        return ShmWire(meeting.socket_to(peer, local=True), peer, leads=rank < peer)
    return network_wire(transport, meeting.socket_to(peer, local=False), peer)


def network_wire(transport: TransportName, connection: socket.socket, peer: int) -> Wire:
    return RdmaWire(connection, peer) if transport == "rdma" else TcpWire(connection, peer)
