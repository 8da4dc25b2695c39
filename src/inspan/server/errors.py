"""Every failure of a request as one type, which each protocol then puts in its own shape."""

import logging

from inspan.core.errors import Cause, InspanError, RequestError, as_fault

_UNAVAILABLE = (Cause.NOT_READY, Cause.SHUT_DOWN)
_log = logging.getLogger(__name__)


class HttpError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code


def as_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, RequestError):
        return HttpError(400, str(error), param=error.param)
    if not isinstance(error, InspanError):
        _log.error("A request failed.", exc_info=error)
    fault = as_fault(error, "The server")
    return HttpError(503 if fault.cause in _UNAVAILABLE else 500, str(fault), code=fault.cause)
