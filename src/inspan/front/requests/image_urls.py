"""The bytes of an image: from a data URL, or from a host that --allowed-media-domains names."""

import asyncio
import base64
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from inspan.core.errors import RequestError, bad_setting
from inspan.core.limits import Limits, which_limit
from inspan.core.version import __version__

if TYPE_CHECKING:  # these take 0.2 s to import, and most servers fetch nothing
    import aiohttp
    from yarl import URL

_MOST_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_LONGEST_URL = 1 << 14
_DATA_URL = re.compile(r"\s{0,64}data:([^,]{0,256}),", re.IGNORECASE)
_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d+)?")
_HEADERS = {"user-agent": f"Inspan/{__version__}", "accept-encoding": "identity"}


def is_data_url(url: str) -> bool:
    return _DATA_URL.match(url) is not None


def read_data_url(url: str) -> bytes:
    """Line breaks, missing padding and the alphabet for URLs are all taken."""
    header, _, data = url.partition(",")
    if not header.lower().rstrip().endswith(";base64"):
        raise RequestError("Its data URL must be in base64, as in `data:image/png;base64,…`.")
    try:
        return base64.urlsafe_b64decode(data + "==")
    except ValueError:
        raise RequestError("Its data is not valid base64.") from None


class Fetcher:
    """Sends no cookie, and uses no proxy or password from the environment."""

    def __init__(self, domains: Iterable[str], limits: Limits) -> None:
        self._allowed = set(map(_host_and_port, domains))
        self._limits = limits

    async def fetch(self, address: str) -> bytes:
        seconds = self._limits.fetch_seconds
        try:
            return await asyncio.wait_for(self._follow(address), seconds)
        except asyncio.TimeoutError:
            message = f"It did not arrive in {seconds:g} s. {which_limit('fetch_seconds')}"
            raise RequestError(message) from None

    async def _follow(self, address: str) -> bytes:
        url = self._checked(address, None)
        import aiohttp

        async with aiohttp.ClientSession(
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
        ) as session:
            for _ in range(_MOST_REDIRECTS + 1):
                try:
                    async with session.get(url, allow_redirects=False) as response:
                        if response.status not in _REDIRECTS or "location" not in response.headers:
                            return await self._read(response)
                except RequestError:
                    raise
                except (aiohttp.ClientError, ValueError) as error:
                    reason = getattr(error, "os_error", None) or type(error).__name__
                    raise RequestError(f"Fetching it from {url.host} failed: {reason}.") from None
                url = self._checked(response.headers["location"], url)
        raise RequestError(f"Its URL redirects more than {_MOST_REDIRECTS} times.")

    def _checked(self, address: str, referrer: "URL | None") -> "URL":
        """The object that is checked is the one that is fetched, so no two parsers can differ."""
        from yarl import URL

        try:
            url = URL(address if len(address) <= _LONGEST_URL else "")
            url = referrer.join(url) if referrer else url
            host, port = url.raw_host, url.port
        except ValueError:
            host = None
        if not host or url.scheme not in ("http", "https"):
            whose = "The URL that it redirects to" if referrer else "Its URL"
            raise RequestError(f"{whose} must be a valid http, https or data URL.")
        if self._allowed.isdisjoint({(host, None), (host, port)}):
            raise RequestError(
                f"It {'redirects to' if referrer else 'is at'} {host[:100]!r}, port {port}, which "
                "the server's --allowed-media-domains does not name. Send it as a data URL."
            )
        return url

    async def _read(self, response: "aiohttp.ClientResponse") -> bytes:
        if response.status != 200:
            raise RequestError(f"{response.url.host} answered with status {response.status}.")
        require_size(response.content_length or 0, self._limits)
        data = bytearray()
        async for piece in response.content.iter_any():
            data += piece
            require_size(len(data), self._limits)
        return bytes(data)


def require_size(size: int, limits: Limits) -> None:
    if size > limits.image_bytes:
        message = f"It has over {limits.image_bytes:,} bytes. {which_limit('image_bytes')}"
        raise RequestError(message)


def _host_and_port(domain: str) -> tuple[str | None, int | None]:
    from yarl import URL

    name = domain.strip()
    if name.count(":") > 1 and "[" not in name:
        name = f"[{name}]"
    try:
        if _HOST_AND_PORT.fullmatch(name):
            url = URL(f"//{name}")
            return url.raw_host, url.explicit_port
    except ValueError:
        pass
    raise bad_setting(
        f"--allowed-media-domains cannot have {domain!r}.",
        "Give each host's whole name, with a port if you like, and with spaces between them: "
        "upload.wikimedia.org images.example.com:8443.",
    )
