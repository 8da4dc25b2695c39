import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from inspan.core.deadline import Deadline
from inspan.core.handshake import Door, Invitation, visit


def test_only_the_holder_of_the_secret_gets_in():
    door = Door("127.0.0.1", b"right")
    with ThreadPoolExecutor() as pool, socket.create_connection(door.invitation.address) as silent:
        admitted = pool.submit(door.admit, Deadline("the guest", 30))
        with pytest.raises(ConnectionError):
            visit(door.invitation, b"wrong")
        with visit(door.invitation, b"right") as guest, admitted.result() as host:
            guest.sendall(b"!")
            assert host.recv(1) == b"!"
        assert silent.recv(1) == b""


def test_a_host_without_the_secret_is_refused():
    with ThreadPoolExecutor() as pool, socket.create_server(("127.0.0.1", 0)) as listener:
        visiting = pool.submit(visit, Invitation(listener.getsockname(), b"challenge"), b"right")
        with listener.accept()[0] as caller:
            caller.sendall(caller.recv(32))
            with pytest.raises(PermissionError):
                visiting.result()


def test_a_door_closes_when_nobody_comes():
    door = Door("127.0.0.1", b"right")
    with pytest.raises(TimeoutError, match="the guest"):
        door.admit(Deadline("the guest", 0.05))
    with pytest.raises(ConnectionRefusedError):
        visit(door.invitation, b"right")
