"""Sockets between two ranks, each of which proves to the other that it holds the launch secret."""

import contextlib
import hmac
import secrets
import selectors
import socket
from dataclasses import dataclass, replace

import msgspec

from inspan.core.deadline import Deadline
from inspan.core.errors import Cause, InspanError
from inspan.core.rendezvous import Rendezvous
from inspan.core.seats import Placement

ARRIVAL_SECONDS = 300.0  # ranks get here at their own pace
_CALL_SECONDS = 10.0
_PROOF_BYTES = 32
_MOST_STRANGERS = 64
_TCP_OPTIONS = {  # a machine that loses power sends no reset, so ask after it
    socket.TCP_NODELAY: 1,
    socket.TCP_KEEPIDLE: 10,
    socket.TCP_KEEPINTVL: 5,
    socket.TCP_KEEPCNT: 4,
}


class Invitation(msgspec.Struct, frozen=True):
    address: tuple[str, int] | bytes  # TCP, or an abstract Unix socket
    challenge: bytes


@dataclass(frozen=True)
class Meeting:
    """Ranks must call on their peers in ascending order, so that none waits in a circle."""

    placement: Placement
    rendezvous: Rendezvous
    topic: str

    def about(self, subtopic: str) -> "Meeting":
        return replace(self, topic=f"{self.topic}/{subtopic}")

    def put(self, key: str, value: bytes) -> None:
        self.rendezvous.put(f"{self.topic}/{key}", value)

    def get(self, key: str) -> bytes:
        return self.rendezvous.get(f"{self.topic}/{key}", ARRIVAL_SECONDS)

    def socket_to(self, peer: int, local: bool) -> socket.socket:
        """A Unix socket if `local`, else TCP. Its reads and writes time out."""
        rank = self.placement.rank
        try:
            connection = self._host(peer, local) if rank < peer else self._visit(peer)
        except OSError as error:
            seats = self.placement.seats
            raise InspanError(
                Cause.PEER_UNREACHABLE,
                f"Rank {rank} at {seats[rank].address} cannot join rank {peer} at "
                f"{seats[peer].address}: {error}.",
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
        address = "" if local else (self.placement.seat.address, 0)  # either way, any free one
        with socket.socket(_family(address)) as listener:
            listener.bind(address)
            listener.listen()
            name = listener.getsockname()
            invitation = Invitation(name if local else name[:2], secrets.token_bytes(32))
            self.put(f"{self.placement.rank}-{peer}", msgspec.msgpack.encode(invitation))
            deadline = Deadline(f"rank {peer} to call", ARRIVAL_SECONDS)
            connection = _admit(listener, self._proof(invitation, b"guest"), deadline)
        connection.sendall(self._proof(invitation, b"host"))
        return connection

    def _visit(self, peer: int) -> socket.socket:
        posted = self.get(f"{peer}-{self.placement.rank}")
        invitation = msgspec.msgpack.decode(posted, type=Invitation)
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(socket.socket(_family(invitation.address)))
            connection.settimeout(_CALL_SECONDS)
            connection.connect(invitation.address)
            connection.sendall(self._proof(invitation, b"guest"))
            answer = read_exactly(connection, _PROOF_BYTES)
            if not hmac.compare_digest(answer, self._proof(invitation, b"host")):
                raise PermissionError("what answered does not hold the launch secret")
            on_failure.pop_all()
        return connection

    def _proof(self, invitation: Invitation, role: bytes) -> bytes:
        return hmac.digest(self.placement.secret, role + invitation.challenge, "sha256")


def read_exactly(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := connection.recv(count - len(data))):
            raise ConnectionError("the other end hung up")
        data += more
    return data


def _family(address: tuple[str, int] | bytes | str) -> socket.AddressFamily:
    if not isinstance(address, tuple):
        return socket.AF_UNIX
    return socket.AF_INET6 if ":" in address[0] else socket.AF_INET


def _admit(listener: socket.socket, proof: bytes, deadline: Deadline) -> socket.socket:
    """The first caller to give `proof`. All are heard at once, so a silent one holds up nobody."""
    heard: dict[socket.socket, bytes] = {}

    def dismiss(caller: socket.socket) -> None:
        selector.unregister(caller)
        del heard[caller]
        caller.close()

    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        try:
            while not deadline.passed:
                ready = {key.fileobj for key, _ in selector.select(deadline.remaining)}
                for caller in [caller for caller in heard if caller in ready]:
                    more = b""
                    with contextlib.suppress(OSError):
                        more = caller.recv(_PROOF_BYTES - len(heard[caller]))
                    heard[caller] += more
                    if hmac.compare_digest(heard[caller], proof):
                        del heard[caller]
                        return caller
                    if not more or len(heard[caller]) == _PROOF_BYTES:
                        dismiss(caller)
                if listener in ready:
                    if len(heard) == _MOST_STRANGERS:
                        dismiss(next(iter(heard)))
                    caller, _ = listener.accept()
                    heard[caller] = b""
                    selector.register(caller, selectors.EVENT_READ)
        finally:
            for caller in heard:
                caller.close()
    raise TimeoutError(str(deadline))
