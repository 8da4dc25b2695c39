"""A wire over TCP."""

import select
import socket

from inspan.transport.wires.wire import has_hung_up, peer_lost


class TcpWire:
    def __init__(self, connection: socket.socket, peer: int) -> None:
        connection.setblocking(False)
        self.peer = peer
        self._socket = connection

    def write(self, data: memoryview) -> int:
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            raise peer_lost(self.peer) from None

    def read(self, into: memoryview) -> int:
        try:
            return self._socket.recv_into(into)
        except BlockingIOError:
            return 0
        except OSError:
            raise peer_lost(self.peer) from None

    def wait(self, to_read: bool, seconds: float) -> None:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN if to_read else select.POLLOUT)
        poller.poll(seconds * 1000)

    def has_ended(self) -> bool:
        return has_hung_up(self._socket)
