"""The page at `/`. Its files hold no data, so they need no API key: what the page asks for does."""

from pathlib import Path
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_FOLDER = Path(__file__).parent
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'self'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with the next, the browser refuses to parse any text
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def routes(root_path: str) -> list[Route]:
    """The page names its base, since behind a proxy its address may lack the last slash."""
    root = quote(root_path.strip("/"))
    base = f"/{root}/" if root else "./"
    index = (_FOLDER / "index.html").read_bytes().replace(b"{base}", base.encode())
    files = [path for path in sorted(_FOLDER.iterdir()) if path.suffix in _MEDIA_TYPES]
    return [
        _fixed("/", index, "text/html"),
        *(_fixed(f"/page/{f.name}", f.read_bytes(), _MEDIA_TYPES[f.suffix]) for f in files),
    ]


def _fixed(path: str, content: bytes, media_type: str) -> Route:
    async def send(request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return Route(path, send)
