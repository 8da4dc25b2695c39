"""The listening socket, which is opened before anything loads so that a mistake costs no time."""

import errno
import ipaddress
import socket

from inspan.core.errors import Cause, InspanError

BACKLOG = 4096
_MAX_PORT = 65535


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= _MAX_PORT:
        raise InspanError(
            Cause.BAD_SETTING, f"--port cannot be {port}.", f"Use a number from 0 to {_MAX_PORT}."
        )
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        # For a name such as localhost, more clients try IPv4 than IPv6.
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        both = address[0] == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        raise _explain(host, port, error) from None


def describe(listener: socket.socket) -> str:
    """The URL, and who can reach it."""
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if ipaddress.ip_address(host).is_loopback:
        return (
            f"{url} (only this machine can reach it; "
            "to let others in, use --host 0.0.0.0 or INSPAN_HOST=0.0.0.0)"
        )
    return f"{url} (open to anyone who can reach this machine)"


def _explain(host: str, port: int, error: Exception) -> InspanError:
    number = getattr(error, "errno", None)
    if number == errno.EADDRINUSE:
        return InspanError(
            Cause.PORT_IN_USE,
            f"Another program is listening on port {port} of {host}.",
            f"Stop it (`ss -ltnp 'sport = :{port}'` names it), or choose another --port.",
        )
    if number == errno.EACCES:
        return InspanError(
            Cause.BAD_SETTING,
            f"This user may not listen on port {port}.",
            "Choose a --port of 1024 or above.",
        )
    return InspanError(
        Cause.WRONG_INTERFACE,
        f"{host!r} is not an address of this machine: {error}",
        "Set --host (or INSPAN_HOST) to 127.0.0.1, to 0.0.0.0 for every interface, "
        "or to an address from `ip address`.",
    )
