"""`--api-key`."""

import hashlib
import hmac
from collections.abc import Iterable, Iterator

from starlette.types import Scope

from inspan.server.errors import HttpError

OPEN_PATHS = frozenset({"/health", "/live", "/ping", "/metrics"})  # probes send no key


class Guard:
    """Compares digests, so that the time taken tells nothing of a key, even its length."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    def check(self, scope: Scope) -> None:
        matches = [
            hmac.compare_digest(hashlib.sha256(offered).digest(), known)
            for offered in _offered_keys(scope)
            for known in self._digests
        ]
        if not any(matches):
            problem = "The API key is wrong." if matches else "This server needs an API key."
            how = "Send it as `Authorization: Bearer KEY` or as `x-api-key: KEY`."
            raise HttpError(401, f"{problem} {how}", code="invalid_api_key")


def _offered_keys(scope: Scope) -> Iterator[bytes]:
    for name, value in dict(scope["headers"]).items():
        if name == b"x-api-key":
            yield value.strip()
        elif name == b"authorization" and value[:7].lower() == b"bearer ":
            yield value[7:].strip()
