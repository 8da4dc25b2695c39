"""A bound on all that the server holds for its clients. Past it, they are told to come back."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from inspan.core.errors import RequestError
from inspan.core.limits import Limits, which_limit
from inspan.front.front import Front
from inspan.front.requests.admission import TOKEN_BYTES, CheckedJob, footprint, token_bytes
from inspan.front.requests.completion import Generation
from inspan.server.errors import HttpError


class Upload:
    """A body that is still arriving."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.evicted: asyncio.Future[None] = asyncio.get_running_loop().create_future()


class Backlog:
    """Counts bodies, the choices that are open, and what they have made and not yet sent."""

    def __init__(self, fronts: Sequence[Front], limits: Limits, most_choices: int) -> None:
        self._held_bytes = 0
        self._uploads: dict[Upload, None] = {}  # oldest first
        self._upload_bytes = 0
        self._scored: dict[Generation, int] = {}  # each with its bytes for a token
        self._fronts = fronts
        self._most_choices = most_choices
        self._limits = limits

    @contextlib.contextmanager
    def upload(self) -> Iterator[Upload]:
        upload = Upload()
        self._uploads[upload] = None
        try:
            yield upload
        finally:
            self._forget(upload)

    def receive(self, upload: Upload, piece: bytes) -> None:
        """The oldest unfinished bodies make room, so those that never end keep nobody out."""
        if upload in self._uploads:
            upload.data += piece
            self._upload_bytes += len(piece)
        while self._upload_bytes > max(self._limits.request_bytes, self._limits.body_bytes):
            self._forget(oldest := next(iter(self._uploads)))
            oldest.data = bytearray()
            oldest.evicted.set_result(None)

    def hold(self, size: int, unsent: int = 0) -> None:
        if (held := self._held_bytes + unsent) + size > self._limits.queued_bytes:
            raise full(f"{held:,} bytes of requests", which_limit("queued_bytes"))
        self._held_bytes += size

    def release(self, size: int) -> None:
        self._held_bytes -= size

    def fit(self, checked: CheckedJob) -> CheckedJob:
        """Safe in any thread. What could never fit gets a 400, so that no client tries it again.

        Choices with no limit of their own end where they would cease to fit.
        """
        job, requests = checked
        most, size = self._limits.request_bytes, job.params.n * sum(map(footprint, requests))
        each = job.params.n * token_bytes(requests[0].sampling.logprobs)
        if job.params.max_tokens is None:
            longest = max(1, job.params.min_tokens, (most - size) // (each * len(requests)))
            requests = [replace(one, max_tokens=min(one.max_tokens, longest)) for one in requests]
        size += each * sum(request.max_tokens for request in requests)
        if size > most:
            raise RequestError(
                f"The choices would take {size:,} bytes, with their prompts, tokens and "
                f"log-probabilities, and one request may take {most:,}: an eighth of the queue. "
                f"Split it, or ask for fewer of each. {which_limit('queued_bytes')}",
                "n",
            )
        return CheckedJob(job, requests)

    def require_batch(self, text_bytes: int, n: int, param: str) -> None:
        """Tokenising a batch to weigh it would take many seconds, so a byte counts as a token."""
        if text_bytes * n > (most := self._limits.request_bytes // TOKEN_BYTES):
            message = f"The prompts, times `n`, come to over {most:,} bytes. Split the batch."
            raise RequestError(f"{message} {which_limit('queued_bytes')}", param)

    @contextlib.contextmanager
    def generate(
        self, front: Front, checked: CheckedJob, streams: bool, owner: int
    ) -> Iterator[Generation]:
        job = checked.job
        salt = f"{owner}:{job.cache_salt}"  # so that no key finds another's prefix
        requests = [replace(request, cache_salt=salt) for request in checked.requests]
        self._require_places(job.params.n * len(requests))
        size = job.params.n * sum(map(footprint, requests))
        self.hold(size, sum(each * one.unsent_tokens for one, each in self._scored.items()))
        with contextlib.ExitStack() as stack:
            stack.callback(self.release, size)
            generation = stack.enter_context(front.generate([CheckedJob(job, requests)], streams))
            if job.params.logprobs is not None:
                self._scored[generation] = token_bytes(job.params.logprobs)
                stack.callback(self._scored.pop, generation)
            yield generation

    def _forget(self, upload: Upload) -> None:
        if upload in self._uploads:
            del self._uploads[upload]
            self._upload_bytes -= len(upload.data)

    def _require_places(self, choices: int) -> None:
        most, taken = self._most_choices, sum(front.open_requests for front in self._fronts)
        if choices > most:
            message = f"The request has {choices} choices, and --max-num-queued-reqs is {most}."
            raise RequestError(f"{message} Split it.", "n")
        if taken + choices > most:
            raise full(f"{taken} choices", "The limit is --max-num-queued-reqs.")


def full(held: str, limit: str) -> HttpError:
    message = f"The server is full, with {held}. Try again later. {limit}"
    return HttpError(429, message, code="rate_limit_exceeded")
