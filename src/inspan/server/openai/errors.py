"""OpenAI's error shape."""

from inspan.server.errors import HttpError
from inspan.server.exchange import Exchange, data_event

END_OF_STREAM = b"data: [DONE]\n\n"


def error_body(error: HttpError) -> dict[str, object]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    details = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": details}


async def send_error(exchange: Exchange, error: HttpError) -> None:
    if exchange.is_streaming:
        await exchange.send_events(data_event(error_body(error)) + END_OF_STREAM, is_last=True)
    else:
        await exchange.send_json(error_body(error), error.status)
