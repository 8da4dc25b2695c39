"""What is done to every request only if a flag asks for it."""

import logging
import re
import time
import uuid

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_ID_HEADER = b"x-request-id"
_USABLE_ID = re.compile(rb"[ -~]{1,256}")
_log = logging.getLogger(__name__)


def with_root_path(app: ASGIApp, root: str) -> ASGIApp:
    """A proxy may strip the prefix or keep it, but static files are found only under it."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        path = "/" if scope["path"] == root else scope["path"]
        path = path if path.startswith(f"{root}/") else root + path
        await app({**scope, "root_path": root, "path": path}, receive, send)

    return wrapped


def with_request_ids(app: ASGIApp) -> ASGIApp:
    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope["headers"]).get(_ID_HEADER, b"")
        request_id = given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex.encode()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], (_ID_HEADER, request_id)]}
            await send(message)

        await app(scope, receive, send_with_id)

    return wrapped


def with_request_log(app: ASGIApp) -> ASGIApp:
    """Headers, queries and bodies stay out of the log, since they hold keys and prompts."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), "unanswered"

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await app(scope, receive, note_status)
        finally:
            client, path = (scope.get("client") or ["local"])[0], scope["path"][:200]
            seconds = time.monotonic() - began
            _log.info("%s %s %a %s %.3f s", client, scope["method"], path, status, seconds)

    return wrapped
