"""Anthropic's error shape."""

from inspan.server.errors import HttpError
from inspan.server.exchange import Exchange, named_event

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: HttpError) -> dict[str, object]:
    kind = _KINDS.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


async def send_error(exchange: Exchange, error: HttpError) -> None:
    body = error_body(error)
    if exchange.is_streaming:
        await exchange.send_events(named_event(body), is_last=True)
    else:
        await exchange.send_json(body, error.status)
