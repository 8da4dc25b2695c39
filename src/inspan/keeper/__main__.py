"""The keeper process. It holds named descriptors, and never maps them or opens a device."""

import contextlib
import hmac
import os
import select
import socket

import msgspec

from inspan.core.ipc.channel import Channel
from inspan.core.ipc.process import allow_many_connections, run_child
from inspan.keeper.link import Listen, Order, peer_of

_ORDER_BYTES = 4096
_CALLER_SECONDS = 5.0


def _serve(front: Channel[Listen]) -> None:
    allow_many_connections()
    listen = front.take()
    listener = socket.socket(fileno=listen.listener)
    held: dict[str, int] = {}
    poller = select.poll()
    poller.register(front, select.POLLIN)
    poller.register(listener, select.POLLIN)
    while front.fileno() not in dict(poller.poll()):  # the front only ever hangs up
        with contextlib.suppress(OSError, msgspec.DecodeError), listener.accept()[0] as line:
            if peer_of(line)[1] == os.geteuid():
                _answer(line, listen.secret, held)


def _answer(line: socket.socket, secret: bytes, held: dict[str, int]) -> None:
    line.settimeout(_CALLER_SECONDS)
    message, given, *_ = socket.recv_fds(line, _ORDER_BYTES, 1)
    try:
        order = msgspec.msgpack.decode(message, type=Order)
        if not hmac.compare_digest(order.secret, secret) or (order.verb == "put" and not given):
            return
        if order.verb == "put":
            new = given.pop()
            given += [held[order.name]] if order.name in held else []
            held[order.name] = new
        elif order.verb == "drop":
            for name in [name for name in held if name.startswith(order.name)]:
                os.close(held.pop(name))
        is_found = order.verb == "get" and order.name in held
        socket.send_fds(line, [b"."], [held[order.name]] if is_found else [])
    finally:
        for descriptor in given:
            os.close(descriptor)


if __name__ == "__main__":
    run_child("The keeper", Listen, _serve)
