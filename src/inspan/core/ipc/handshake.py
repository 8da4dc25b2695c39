"""Making a connection on which each end has proved that it holds the launch secret."""

import contextlib
import hmac
import secrets
import selectors
import socket

import msgspec

from inspan.core.deadline import Deadline

_CALL_SECONDS = 10.0
_PROOF_BYTES = 32
_MOST_STRANGERS = 64


class Invitation(msgspec.Struct, frozen=True):
    address: tuple[str, int] | bytes  # TCP, or an abstract Unix socket
    challenge: bytes


class SecretListener:
    """Listens for one peer: on a free TCP port of `host`, or without one on a Unix socket."""

    def __init__(self, host: str | None, secret: bytes) -> None:
        address = "" if host is None else (host, 0)
        with contextlib.ExitStack() as on_failure:
            self._listener = on_failure.enter_context(socket.socket(_family(address)))
            self._listener.bind(address)
            self._listener.listen()
            on_failure.pop_all()
        name = self._listener.getsockname()
        self.invitation = Invitation(name if host is None else name[:2], secrets.token_bytes(32))
        self._secret = secret

    def accept(self, deadline: Deadline) -> socket.socket:
        """Stops listening, whether or not the peer came."""
        with self._listener:
            proof = _proof(self._secret, self.invitation, b"guest")
            connection = _first_with(proof, self._listener, deadline)
        connection.sendall(_proof(self._secret, self.invitation, b"host"))
        return connection


def dial(invitation: Invitation, secret: bytes) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(_family(invitation.address)))
        connection.settimeout(_CALL_SECONDS)
        connection.connect(invitation.address)
        connection.sendall(_proof(secret, invitation, b"guest"))
        answer = read_exactly(connection, _PROOF_BYTES)
        if not hmac.compare_digest(answer, _proof(secret, invitation, b"host")):
            raise PermissionError("what answered does not hold the launch secret")
        on_failure.pop_all()
    return connection


def read_exactly(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := connection.recv(count - len(data))):
            raise ConnectionError("the other end hung up")
        data += more
    return data


def _proof(secret: bytes, invitation: Invitation, role: bytes) -> bytes:
    return hmac.digest(secret, role + invitation.challenge, "sha256")


def _family(address: tuple[str, int] | bytes | str) -> socket.AddressFamily:
    if not isinstance(address, tuple):
        return socket.AF_UNIX
    return socket.AF_INET6 if ":" in address[0] else socket.AF_INET


def _first_with(proof: bytes, listener: socket.socket, deadline: Deadline) -> socket.socket:
    """All callers are heard at once, so a silent one holds up nobody."""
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
