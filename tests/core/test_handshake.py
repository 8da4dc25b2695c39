import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from inspan.core.deadline import Deadline
from inspan.core.ipc.handshake import Invitation, SecretListener, dial


def test_only_the_holder_of_the_secret_gets_in():
    listener = SecretListener("127.0.0.1", b"right")
    with (
        ThreadPoolExecutor() as pool,
        socket.create_connection(listener.invitation.address) as silent,
    ):
        admitted = pool.submit(listener.accept, Deadline("the guest", 30))
        with pytest.raises(ConnectionError):
            dial(listener.invitation, b"wrong")
        with dial(listener.invitation, b"right") as guest, admitted.result() as host:
            guest.sendall(b"!")
            assert host.recv(1) == b"!"
        assert silent.recv(1) == b""


def test_a_host_without_the_secret_is_refused():
    with ThreadPoolExecutor() as pool, socket.create_server(("127.0.0.1", 0)) as listener:
        visiting = pool.submit(dial, Invitation(listener.getsockname(), b"challenge"), b"right")
        with listener.accept()[0] as caller:
            caller.sendall(caller.recv(32))
            with pytest.raises(PermissionError):
                visiting.result()


def test_a_door_closes_when_nobody_comes():
    listener = SecretListener("127.0.0.1", b"right")
    with pytest.raises(TimeoutError, match="the guest"):
        listener.accept(Deadline("the guest", 0.05))
    with pytest.raises(ConnectionRefusedError):
        dial(listener.invitation, b"right")
