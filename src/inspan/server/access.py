"""Who may call: the holders of a key, and the pages of some sites."""

import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Iterator

from starlette.datastructures import Headers
from starlette.types import Scope

from inspan.server.errors import HttpError
from inspan.server.options import ServerOptions

OPEN_PATHS = frozenset({"/health", "/live", "/ping", "/metrics"})  # probes send no key
LOOPBACK_ORIGIN = r"[a-z]+://(([a-z0-9.-]+\.)?localhost|127(\.\d+){3}|\[::1\])(:\d+)?"
_PORT = re.compile(r":\d*$")
_UNREGISTRABLE = (".localhost", ".internal")  # as in host.docker.internal


class Access:
    """Compares digests, so that the time taken tells nothing of a key, even its length."""

    def __init__(self, options: ServerOptions, is_on_loopback: bool) -> None:
        self._digests = [hashlib.sha256(key.encode()).digest() for key in options.api_keys]
        self._origins = [origin.rstrip("/").lower() for origin in options.allowed_origins]
        self._proxies = set(map(_name_in, options.allowed_hosts))
        self._names = {"", "localhost", socket.gethostname().lower(), *self._proxies}
        self._checks_host = "*" not in self._proxies and bool(
            self._proxies or (is_on_loopback and not self._digests)
        )

    @property
    def readers(self) -> list[str]:
        """The origins that CORS admits. Any page may try a key, unless the user has named some."""
        return self._origins or (["*"] if self._digests else [])

    def owner(self, scope: Scope) -> int:
        """A digest of the request's key, which a restart does not change. 0 without keys."""
        if not self._digests:
            return 0
        if number := self._key_number(scope):
            return int.from_bytes(self._digests[number - 1], "big")
        problem = "This server needs an API key."
        if list(_offered_keys(scope)):
            problem = "The API key is wrong."
        how = "Send it as `Authorization: Bearer KEY` or as `x-api-key: KEY`."
        raise HttpError(401, f"{problem} {how}", code="invalid_api_key")

    def check_site(self, scope: Scope) -> None:
        """A browser sends a page's POST unasked, and a site can point its own name at 127.0.0.1."""
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        if self._checks_host and not self._is_ours(_name_in(host)):
            message = "This server does not know that Host. If it is a proxy's name, start the "
            message += f"server with it in --allowed-hosts: {host[:100]!r}."
        elif origin and not self._admits(origin, host, headers, scope["method"]):
            message = "Pages of that site may not call this server without a valid API key. To let "
            message += f"them, start it with their origin in --allowed-origins: {origin[:100]!r}."
        else:
            return
        if not self._key_number(scope):
            raise HttpError(403, message, code="foreign_site")

    def _is_ours(self, name: str) -> bool:
        try:
            return bool(ipaddress.ip_address(name))  # which no site's DNS can redirect
        except ValueError:
            return name in self._names or name.endswith(_UNREGISTRABLE)

    def _admits(self, origin: str, host: str, headers: Headers, method: str) -> bool:
        allowed = self.readers if method == "OPTIONS" else self._origins  # a preflight has no key
        site = origin.partition("://")[2]
        return bool(
            {"*", origin}.intersection(allowed)
            or re.fullmatch(LOOPBACK_ORIGIN, origin)
            or (site and (site == host or _name_in(site) in self._proxies))
            or headers.get("sec-fetch-site") == "same-origin"  # where a proxy has changed the Host
        )

    def _key_number(self, scope: Scope) -> int:
        matches = [
            number
            for offered in _offered_keys(scope)
            for number, known in enumerate(self._digests, 1)
            if hmac.compare_digest(hashlib.sha256(offered).digest(), known)
        ]
        return min(matches, default=0)


def _name_in(host: str) -> str:
    return _PORT.sub("", host.lower()).strip("[]")


def _offered_keys(scope: Scope) -> Iterator[bytes]:
    for name, value in dict(scope["headers"]).items():
        if name == b"x-api-key":
            yield value.strip()
        elif name == b"authorization" and value[:7].lower() == b"bearer ":
            yield value[7:].strip()
