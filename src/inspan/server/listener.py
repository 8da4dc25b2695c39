"""The socket and its TLS, made before anything loads so that a mistake costs no time."""

import contextlib
import errno
import ipaddress
import os
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path

from inspan.core.errors import Cause, InspanError, bad_setting
from inspan.server.options import ServerOptions

BACKLOG = 4096
_MAX_PORT = 65535


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= _MAX_PORT:
        raise bad_setting(f"--port cannot be {port}.", f"Use a number from 0 to {_MAX_PORT}.")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        # For a name such as localhost, more clients try IPv4 than IPv6.
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        both = address[0] == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        raise _explain(host, port, error) from None


@contextlib.contextmanager
def listen_at_path(path: str) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            if Path(path).is_socket() and _is_abandoned(path):
                os.unlink(path)
            listener.bind(path)
        except OSError as error:
            raise InspanError(
                Cause.PORT_IN_USE if error.errno == errno.EADDRINUSE else Cause.BAD_SETTING,
                f"--uds {path} cannot be made: {error}.",
                "Choose a short path that is not in use, in a folder that you may write to.",
            ) from None
        listener.listen(BACKLOG)
        try:
            yield listener
        finally:
            Path(path).unlink(missing_ok=True)


def is_on_loopback(listener: socket.socket) -> bool:
    is_ip = listener.family != socket.AF_UNIX
    return is_ip and ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def describe(listener: socket.socket, options: ServerOptions) -> str:
    """The URL, and who can reach it."""
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    host, port = listener.getsockname()[:2]
    scheme = "https" if options.tls else "http"
    url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    if is_on_loopback(listener):
        return (
            f"{url} (only this machine can reach it; "
            "to let others in, use --host 0.0.0.0 or INSPAN_HOST=0.0.0.0)"
        )
    who = "has the API key" if options.api_keys else "can reach this machine"
    return f"{url} (open to anyone who {who})"


def _is_abandoned(path: str) -> bool:
    """A server that was killed leaves its socket behind."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(path) == errno.ECONNREFUSED


def _explain(host: str, port: int, error: Exception) -> InspanError:
    number = getattr(error, "errno", None)
    if number == errno.EADDRINUSE:
        return InspanError(
            Cause.PORT_IN_USE,
            f"Another program is listening on port {port} of {host}.",
            f"Stop it (`ss -ltnp 'sport = :{port}'` names it), or choose another --port.",
        )
    if number == errno.EACCES:
        return bad_setting(
            f"This user may not listen on port {port}.",
            "Choose a --port of 1024 or above.",
        )
    return InspanError(
        Cause.WRONG_INTERFACE,
        f"{host!r} is not an address of this machine: {error}",
        "Set --host (or INSPAN_HOST) to 127.0.0.1, to 0.0.0.0 for every interface, "
        "or to an address from `ip address`.",
    )


def tls_context(
    certfile: str | None = None,
    keyfile: str | None = None,
    ca_certs: str | None = None,
    cert_reqs: int = 0,
    ciphers: str | None = None,
) -> ssl.SSLContext | None:
    if certfile is None:
        if keyfile or ca_certs or cert_reqs or ciphers:
            raise bad_setting("The --ssl flags need a certificate.", "Add --ssl-certfile.")
        return None
    if cert_reqs not in list(ssl.VerifyMode):
        raise bad_setting(f"--ssl-cert-reqs cannot be {cert_reqs}.", "Use 0, 1 or 2.")
    if cert_reqs and not ca_certs:
        raise bad_setting(
            "--ssl-cert-reqs has nothing to check clients against.", "Add --ssl-ca-certs."
        )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(cert_reqs)
    try:
        flags = "--ssl-certfile and --ssl-keyfile"
        key = _file("--ssl-keyfile", keyfile) if keyfile else None
        # With no password given, OpenSSL would wait for one at the terminal.
        context.load_cert_chain(_file("--ssl-certfile", certfile), key, password=lambda: "")
        if ca_certs:
            flags = "--ssl-ca-certs"
            context.load_verify_locations(_file(flags, ca_certs))
        if ciphers:
            flags = "--ssl-ciphers"
            context.set_ciphers(ciphers)
    except OSError as error:
        raise bad_setting(
            f"OpenSSL refused {flags}: {error}",
            "Use PEM files, a key that matches the certificate and has no passphrase, "
            "and ciphers from `openssl ciphers`.",
        ) from None
    return context


def _file(flag: str, path: str) -> str:
    path = os.path.expanduser(path)
    if not os.access(path, os.R_OK):
        raise bad_setting(f"{flag} {path} cannot be read.", "Check the path and its permissions.")
    return path
