"""The front's record of each open request, and waiting on those that one call made."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from inspan.core.errors import InspanError, RequestError
from inspan.core.protocol.request import FinishReason, Output, Request, TokenLogprobs
from inspan.front.requests.params import stop_strings
from inspan.front.requests.prompts import Job
from inspan.front.requests.thinking import ThinkingMeter
from inspan.text.detokenizer import Detokenizer
from inspan.text.stop_strings import StopStrings
from inspan.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Delta:
    """What a completion has gained since the last delta was taken."""

    index: int
    text: str
    tokens: list[int]
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    prompt_logprobs: list[TokenLogprobs] | None = None  # in the first delta; none for token 0


class Completion:
    """One choice of one prompt: its tokens and text, its strikes, and its times."""

    def __init__(
        self,
        generation: "Generation",
        siblings: range,
        request: Request,
        job: Job,
        tokenizer: Tokenizer | None,
    ) -> None:
        params = job.params
        self.generation = generation
        self.index = len(generation.completions)
        self.request = request
        self.siblings = siblings  # the indices of its prompt's choices
        self.tokens: list[int] = []
        self.vectors = b""
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.is_open = True
        self.replica = 0  # the index of the last that had it
        self.strikes = 0
        self.cleared_at = 0  # the output length at which it loses them
        self.starts = 0
        self.arrived = time.monotonic()
        self.started = self.first_token = self.last_token = 0.0
        self._stop_reason: str | int | None = None
        self._form = job.form
        self._named_stop_tokens = frozenset(params.stop_token_ids or ())
        self._keeps_stop = params.include_stop_str_in_output
        self._detokenizer = None
        if tokenizer and params.detokenize:
            self._detokenizer = Detokenizer(tokenizer, params.skip_special_tokens, job.markers)
        self.meter = None
        if tokenizer and job.thinking:
            self.meter = ThinkingMeter(job.thinking, tokenizer, request.max_tokens)
        stops = stop_strings(params)
        self._stops = StopStrings(stops, self._keeps_stop) if stops else None
        self._is_prompt_only = params.max_tokens == 0
        self._prompt_logprobs: list[TokenLogprobs] | None = None
        self.tokens_taken = 0
        self._new_text: list[str] = []
        self._new_logprobs: list[TokenLogprobs] = []

    def absorb(self, output: Output) -> None:
        if not self.tokens:  # a later count would be that of a resumption
            self.cached_tokens = output.cached_tokens
            self._prompt_logprobs = output.prompt_logprobs
        if self._is_prompt_only:
            self.finish_reason, self.vectors = "length", output.vectors
            return
        for position, token in enumerate(output.tokens):
            self.tokens.append(token)
            if output.logprobs:
                self._new_logprobs.append(output.logprobs[position])
            if output.finish_reason == "stop" and position == len(output.tokens) - 1:
                self._stop_reason = token if token in self._named_stop_tokens else None
                if not self._keeps_stop:
                    break
            if self._detokenizer:
                self._add_text(self._detokenizer.push(token))
                if self.finish_reason:
                    return
        if output.finish_reason:
            self.finish_reason = output.finish_reason
            if self._detokenizer:
                self._add_text(self._detokenizer.finish())
            if self._stops:
                self._new_text.append(self._stops.finish())

    def refusal(self, reason: str) -> RequestError:
        return RequestError(reason, self._form.field if self._form else None)

    def take_delta(self) -> Delta:
        delta = Delta(
            self.index,
            "".join(self._new_text),
            self.tokens[self.tokens_taken :],
            None if self.request.sampling.logprobs is None else self._new_logprobs,
            self.finish_reason,
            self._stop_reason,
            self._prompt_logprobs,
        )
        self._prompt_logprobs = None
        self.tokens_taken, self._new_text, self._new_logprobs = len(self.tokens), [], []
        return delta

    def _add_text(self, text: str) -> None:
        if self._stops:
            text = self._stops.push(text, len(self.tokens) > self.request.sampling.min_tokens)
            if self._stops.matched:
                self.finish_reason, self._stop_reason = "stop", self._stops.matched
        self._new_text.append(text)


class Generation:
    """Every wait here ends, since stalls and restarts are bounded and then reach `fail`."""

    def __init__(self, streams: bool) -> None:
        self.completions: list[Completion] = []
        self._streams = streams
        self._unfinished = 0
        self._changed: dict[int, Completion] = {}
        self._error: InspanError | RequestError | None = None
        self._compiling: set[int] = set()
        self._wake = asyncio.Event()
        self._compiled = asyncio.Event()

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    @property
    def unsent_tokens(self) -> int:
        return sum(len(c.tokens) - self._streams * c.tokens_taken for c in self.completions)

    def add(self, choices: list[Request], job: Job, tokenizer: Tokenizer | None) -> None:
        """Those of one prompt."""
        siblings = range(len(self.completions), len(self.completions) + len(choices))
        for request in choices:
            self.completions.append(Completion(self, siblings, request, job, tokenizer))
        self._unfinished += len(choices)
        if job.form:
            self._compiling.update(siblings)

    def note_compiled(self, completion: Completion) -> None:
        self._compiling.discard(completion.index)
        self._compiled.set()

    def note_change(self, completion: Completion) -> None:
        if completion.finish_reason:
            self._unfinished -= 1
        if self._streams or completion.finish_reason:
            self._changed[completion.index] = completion
            self._wake.set()

    def fail(self, error: InspanError | RequestError) -> None:
        self._error = error
        self._wake.set()
        self._compiled.set()

    async def accepted(self) -> None:
        """Await this before starting a stream: it raises if the engine refuses a grammar."""
        while self._compiling:
            if self._error:
                raise self._error
            self._compiled.clear()
            await self._compiled.wait()

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """A slow reader gets fewer, larger deltas. Without `streams`, each is a whole choice."""
        while self._unfinished or self._changed:
            await self._wake.wait()
            changed, self._changed = self._changed, {}
            if not self._error:
                self._wake.clear()
            elif not changed:
                raise self._error
            yield [completion.take_delta() for completion in changed.values()]

    async def whole(self) -> list[Delta]:
        """Each choice in order, once all have ended."""
        assert not self._streams
        deltas = [delta async for batch in self.deltas() for delta in batch]
        return sorted(deltas, key=lambda delta: delta.index)
