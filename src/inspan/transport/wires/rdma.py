"""A wire over RDMA: a reliable queue pair, with a ring of buffers each way.

Peers may only send, never address our memory. A sender waits to be told of free buffers, since a
card that finds none sends again and again for as long as the receiver is busy.
"""

import contextlib
import ctypes
import errno
import itertools
import mmap
import os
import socket
import struct
from typing import Any

from inspan.core.errors import Cause, InspanError
from inspan.core.ipc.handshake import read_exactly
from inspan.transport.wires import verbs
from inspan.transport.wires.rdma_port import Port, fabric_setting, find_port, misconfigured
from inspan.transport.wires.wire import doze, has_hung_up, peer_lost

_SLOT_BYTES = 64 << 10
_SEND_SLOTS = 8
_RECEIVE_SLOTS = 24
_SLOTS_PER_CREDIT = 8  # a byte on the socket says that so many are free again
_ENDPOINT = struct.Struct("!IHBB16s")  # queue pair number, LID, MTU, the port's flags, GID
_ACK_TIMEOUT_CODE = 18  # 1.07 s, seven times over
# The card may write to a buffer for as long as its queue pair exists, which is until we exit.
_registered: list[mmap.mmap] = []


class _Ring:
    """Buffers that are posted, and complete, in turn."""

    def __init__(self, context: int, domain: int, request_type: Any, slots: int) -> None:
        size = slots * _SLOT_BYTES
        memory = mmap.mmap(-1, size)
        _registered.append(memory)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        region = _made("ibv_reg_mr", domain, start, size, verbs.ACCESS_LOCAL_WRITE)
        key = verbs.Region.from_address(region).lkey
        self.queue = _made("ibv_create_cq", context, slots, None, None, 0)
        offsets = range(0, size, _SLOT_BYTES)
        self.slots = [memoryview(memory)[at : at + _SLOT_BYTES] for at in offsets]
        self.spans = [verbs.Span(start + at, _SLOT_BYTES, key) for at in offsets]
        self.requests = [
            request_type(sg_list=ctypes.addressof(span), num_sge=1) for span in self.spans
        ]
        self.turn = 0


class RdmaWire:
    """`connection` carries addresses and credits, and shows a death, of which RDMA says nothing."""

    def __init__(self, connection: socket.socket, peer: int) -> None:
        self.peer = peer
        self._socket = connection
        self._port = find_port(connection.getsockname()[0])
        context = _open(self._port)
        operations = verbs.Context.from_address(context).ops
        self._post_send = verbs.Post(operations.post_send)
        self._post_receive = verbs.Post(operations.post_recv)
        self._poll = verbs.Poll(operations.poll_cq)
        self._completion = verbs.Completion()
        self._refused = ctypes.c_void_p()
        self._unacknowledged = 0
        self._free_at_peer = _RECEIVE_SLOTS

        domain = _made("ibv_alloc_pd", context)
        self._outgoing = _Ring(context, domain, verbs.SendRequest, _SEND_SLOTS)
        self._incoming = _Ring(context, domain, verbs.ReceiveRequest, _RECEIVE_SLOTS)
        for request in self._outgoing.requests:
            request.opcode = verbs.OPCODE_SEND
        wanted = verbs.NewQueuePair(
            send_cq=self._outgoing.queue,
            recv_cq=self._incoming.queue,
            cap=verbs.Capacities(_SEND_SLOTS, _RECEIVE_SLOTS, 1, 1),
            qp_type=verbs.QP_RELIABLE,
            sq_sig_all=True,
        )
        self._pair = _made("ibv_create_qp", domain, ctypes.byref(wanted))
        try:
            self._join(context)
        except OSError:
            raise peer_lost(peer) from None
        connection.setblocking(False)

    def write(self, data: memoryview) -> int:
        ring = self._outgoing
        if not self._free_at_peer:
            self._collect_credits()
        if self._unacknowledged == _SEND_SLOTS or not self._free_at_peer:
            self._reap()
            if self._unacknowledged == _SEND_SLOTS or not self._free_at_peer:
                return 0
        count = ring.spans[ring.turn].length = min(len(data), _SLOT_BYTES)
        ring.slots[ring.turn][:count] = data[:count]
        self._post(self._post_send, ring)
        self._unacknowledged += 1
        self._free_at_peer -= 1
        return count

    def read(self, into: memoryview) -> int:
        ring = self._incoming
        if not self._has_completed(ring):
            self._reap()  # a send that failed is the likeliest reason for a silent peer
            return 0
        count = min(len(into), _SLOT_BYTES)
        into[:count] = ring.slots[ring.turn][:count]
        self._post(self._post_receive, ring)
        if ring.turn % _SLOTS_PER_CREDIT == 0:
            with contextlib.suppress(OSError):  # a peer that has gone needs none
                self._socket.send(b"c")
        return count

    def wait(self, to_read: bool, seconds: float) -> None:
        doze(seconds)

    def has_ended(self) -> bool:
        self._collect_credits()
        return has_hung_up(self._socket)

    def _collect_credits(self) -> None:
        with contextlib.suppress(OSError):
            self._free_at_peer += len(self._socket.recv(_RECEIVE_SLOTS)) * _SLOTS_PER_CREDIT

    def _join(self, context: int) -> None:
        port, state = self._port, verbs.PortAttributes()
        _check("ibv_query_port", context, port.number, ctypes.byref(state))
        partition = fabric_setting("NCCL_IB_PKEY", 0xFFFF)
        self._modify(
            qp_state=verbs.QP_INIT, pkey_index=partition, port_num=port.number, qp_access_flags=0
        )
        for _ in range(_RECEIVE_SLOTS):
            self._post(self._post_receive, self._incoming)
        number = verbs.QueuePair.from_address(self._pair).qp_num
        ours = _ENDPOINT.pack(number, state.lid, state.active_mtu, state.flags, port.gid.packed)
        self._socket.sendall(ours)
        number, lid, mtu, flags, gid = _ENDPOINT.unpack(read_exactly(self._socket, len(ours)))
        self._modify(
            qp_state=verbs.QP_READY_TO_RECEIVE,
            ah_attr=path_to(port, lid, gid, flags | state.flags),
            path_mtu=min(mtu, state.active_mtu),
            dest_qp_num=number,
            rq_psn=0,
            max_dest_rd_atomic=1,
            min_rnr_timer=0,
        )
        self._modify(
            qp_state=verbs.QP_READY_TO_SEND,
            timeout=_ACK_TIMEOUT_CODE,
            retry_cnt=7,
            rnr_retry=0,
            sq_psn=0,
            max_rd_atomic=1,
        )
        self._socket.sendall(b"r")  # neither may send before the other can receive
        read_exactly(self._socket, 1)

    def _modify(self, **fields: object) -> None:
        mask = sum(verbs.QP_FIELD_BITS[name] for name in fields)
        _check("ibv_modify_qp", self._pair, ctypes.byref(verbs.QueuePairAttributes(**fields)), mask)

    def _post(self, post: Any, ring: _Ring) -> None:
        request = ctypes.byref(ring.requests[ring.turn])
        if code := post(self._pair, request, ctypes.byref(self._refused)):
            raise self._broken(os.strerror(abs(code)))
        ring.turn = (ring.turn + 1) % len(ring.slots)

    def _reap(self) -> None:
        while self._unacknowledged and self._has_completed(self._outgoing):
            self._unacknowledged -= 1

    def _has_completed(self, ring: _Ring) -> bool:
        found = self._poll(ring.queue, 1, ctypes.byref(self._completion))
        if found < 0:
            raise self._broken("the completion queue cannot be read")
        if found and self._completion.status:
            raise self._broken(verbs.library().ibv_wc_status_str(self._completion.status).decode())
        return bool(found)

    def _broken(self, problem: str) -> InspanError:
        if self.has_ended():
            return peer_lost(self.peer)
        return misconfigured(
            f"RDMA from {self._port.device} ({self._port.address}) to rank {self.peer} failed: "
            f"{problem}.",
            "Check that the two ports reach each other, for example with ibv_rc_pingpong. "
            "NCCL_IB_HCA chooses the device.",
        )


def path_to(port: Port, lid: int, gid: bytes, flags: int) -> ctypes.Structure:
    """`flags` are those of either end's port. A lossless fabric is often so for one class only."""
    traffic_class, level = fabric_setting("NCCL_IB_TC", 255), fabric_setting("NCCL_IB_SL", 15)
    route = verbs.GlobalRoute(struct.unpack("=2Q", gid), 0, port.gid_index, 255, traffic_class)
    is_global = port.is_ethernet or bool(flags & verbs.PORT_NEEDS_GRH)
    return verbs.Path(route, lid, level, is_global=is_global, port_num=port.number)


def _open(port: Port) -> int:
    fix = "Install libibverbs and your card's provider (Debian: ibverbs-providers)"
    try:
        ibv = verbs.library()
    except OSError as error:
        raise misconfigured(f"libibverbs cannot be loaded: {error}.", f"{fix}.") from None
    if devices := ibv.ibv_get_device_list(None):
        try:
            for device in itertools.takewhile(bool, devices):
                if ibv.ibv_get_device_name(device).decode() == port.device:
                    return _made("ibv_open_device", device)
        finally:
            ibv.ibv_free_device_list(devices)
    raise misconfigured(
        f"The kernel has the RDMA device {port.device}, but libibverbs does not find it.",
        f"{fix}, and give a container /dev/infiniband.",
    )


def _made(function: str, *arguments: object) -> int:
    """For a function that returns a pointer."""
    pointer: int | None = getattr(verbs.library(), function)(*arguments)
    if not pointer:
        raise _failure(function, ctypes.get_errno())
    return pointer


def _check(function: str, *arguments: object) -> None:
    """For a function that returns an error number."""
    if code := getattr(verbs.library(), function)(*arguments):
        raise _failure(function, code if code > 0 else ctypes.get_errno())


def _failure(function: str, code: int) -> InspanError:
    seen = f"{function} failed: {os.strerror(code)}."
    if code == errno.ENOMEM or (function, code) == ("ibv_reg_mr", errno.EPERM):
        return InspanError(
            Cause.MEMLOCK_LIMIT,
            seen,
            "Allow locked memory where the workers start: `ulimit -l unlimited`, or "
            "`--ulimit memlock=-1` for a container.",
        )
    return misconfigured(
        seen, "Unset NCCL_IB_GID_INDEX, and check that the two RDMA interfaces reach each other."
    )
