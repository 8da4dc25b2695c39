"""Every failure of a request as one type, which each protocol then puts in its own shape."""

import logging
import re
import time
from collections import deque

from inspan.core.errors import Cause, InspanError, RequestError, as_fault
from inspan.front.requests.prompts import ContextExceeded

_UNAVAILABLE = (Cause.NOT_READY, Cause.SHUT_DOWN)
# After this may come a client's text. A "word" is the server's own, and a type names no content.
_QUOTATION = re.compile(r"""(?<![\w`])(?!"\w+"|(?<=of type )'\w+')['"\[{]|: |\n""")
_LINES_A_MINUTE = 10
_log = logging.getLogger(__name__)


class HttpError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code


class RefusalLog:
    """Agents often hide an error and try again, so the log is where their user can see it."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=_LINES_A_MINUTE)
        self._unlogged = 0

    def note(self, path: str, error: HttpError) -> None:
        if error.status >= 500:
            return
        now = time.monotonic()
        if len(self._times) == _LINES_A_MINUTE and now - self._times[0] < 60:
            self._unlogged += 1
            return
        self._times.append(now)
        reason = _QUOTATION.split(str(error), 1)[0][:300].rstrip()
        others = f" ({self._unlogged} before it were not logged)" if self._unlogged else ""
        _log.info("Refused %a with %d%s: %a", path[:100], error.status, others, reason)
        self._unlogged = 0


def as_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, RequestError):
        code = "context_length_exceeded" if isinstance(error, ContextExceeded) else None
        return HttpError(400, str(error), param=error.param, code=code)
    if not isinstance(error, InspanError):
        _log.error("A request failed.", exc_info=error)
    fault = as_fault(error, "The server")
    return HttpError(503 if fault.cause in _UNAVAILABLE else 500, str(fault), code=fault.cause)
