"""A bound on all that the server holds for its clients. Past it, they are told to come back."""

import contextlib
from collections.abc import Iterable, Iterator

from inspan.core.errors import RequestError
from inspan.core.limits import which_limit
from inspan.core.request import Request
from inspan.front.footprint import TOKEN_BYTES, footprint
from inspan.front.front import Front
from inspan.front.generation import Generation
from inspan.front.prompts import Job
from inspan.server.errors import HttpError


class Backlog:
    """Counts bodies, even those that are still arriving, and the choices that are open."""

    def __init__(self, front: Front, most_choices: int) -> None:
        self._held_bytes = 0
        self._front = front
        self._most_choices = most_choices
        self._limits = front.settings.request_limits

    def hold(self, size: int) -> None:
        if self._held_bytes + size > self._limits.queued_bytes:
            raise _full(f"{self._held_bytes:,} bytes of requests", which_limit("queued_bytes"))
        self._held_bytes += size

    def release(self, size: int) -> None:
        self._held_bytes -= size

    def weigh(self, requests: Iterable[Request]) -> int:
        """What could never fit gets a 400, so that no client tries it again and again."""
        size = sum(map(footprint, requests))
        if size > self._limits.request_bytes:
            raise RequestError(
                f"Each choice has a copy of its prompt, and these would take {size:,} bytes. One "
                f"request may take an eighth of the queue. Split it. {which_limit('queued_bytes')}",
                "n",
            )
        return size

    def require_batch(self, text_bytes: int, n: int, param: str) -> None:
        """Tokenising a batch to weigh it would take many seconds, so a byte counts as a token."""
        if text_bytes * n > (most := self._limits.request_bytes // TOKEN_BYTES):
            message = f"The prompts, times `n`, come to over {most:,} bytes. Split the batch."
            raise RequestError(f"{message} {which_limit('queued_bytes')}", param)

    @contextlib.contextmanager
    def generate(self, job: Job, streams: bool) -> Iterator[Generation]:
        completions = self._front.admit([job])
        size = self.weigh(completion.request for completion in completions)
        self._require_places(len(completions))
        self.hold(size)
        try:
            with self._front.generate(completions, streams) as generation:
                yield generation
        finally:
            self.release(size)

    def _require_places(self, choices: int) -> None:
        most, taken = self._most_choices, self._front.open_requests
        if choices > most:
            message = f"The request has {choices} choices, and --max-num-queued-reqs is {most}."
            raise RequestError(f"{message} Split it.", "n")
        if taken + choices > most:
            raise _full(f"{taken} choices", "The limit is --max-num-queued-reqs.")


def _full(held: str, limit: str) -> HttpError:
    message = f"The server is full, with {held}. Try again later. {limit}"
    return HttpError(429, message, code="rate_limit_exceeded")
