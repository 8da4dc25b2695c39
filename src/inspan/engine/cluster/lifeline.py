"""A process's second connection. It carries its log, and its end is the order to kill it.

So a process dies with its engine, and on a machine that is cut off, without any help from Ray.
"""

import contextlib
import os
import socket

_PROBE_SECONDS = 2
_LONGEST_LINE = 1 << 16
_STDERR = 2


def tighten(lifeline: socket.socket, seconds: float) -> None:
    """Have the kernel break it once the other machine has been silent for `seconds`."""
    lifeline.settimeout(None)
    lifeline.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    lifeline.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_SECONDS)
    lifeline.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
    lifeline.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))


def wait_for_end(lifeline: socket.socket) -> None:
    with contextlib.suppress(OSError):
        lifeline.recv(1)


def relay_log(lifeline: socket.socket, label: str) -> None:
    """Copy its lines to our own log until it ends. Raises OSError if it breaks."""
    prefix = f"[{label}] ".encode()
    with lifeline.makefile("rb") as lines:
        while line := lines.readline(_LONGEST_LINE):
            with contextlib.suppress(OSError):  # a closed log is no reason to end the process
                os.write(_STDERR, prefix + line.removesuffix(b"\n") + b"\n")
