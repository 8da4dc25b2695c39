"""Running a request's prompts, and sending the choices whole or as a stream of chunks."""

import functools
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import asdict

from inspan.core.abandon import in_thread
from inspan.core.errors import RequestError
from inspan.front.requests.completion import Completion, Delta, Generation
from inspan.front.requests.prompts import Job
from inspan.server.exchange import Exchange, data_event
from inspan.server.openai.errors import END_OF_STREAM
from inspan.server.openai.generation_body import GenerationBody
from inspan.server.openai.logprobs import is_large
from inspan.server.service import Service


class Envelope(msgspec.Struct, gc=False):
    id: str
    object: str
    created: int
    model: str
    choices: list[msgspec.Struct]
    usage: dict[str, int | dict[str, int]] | UnsetType = UNSET
    prompt_token_ids: Sequence[int] | UnsetType = UNSET
    prompt_logprobs: Any = UNSET


class Reply(ABC):
    """A subclass gives the shape of a choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, body: GenerationBody, job: Job) -> None:
        self._service = service
        self._body = body
        self._checked = service.check(job)
        self._prompts = [prompt.tokens for prompt in job.prompts]
        self._params = job.params
        self._id = f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}"
        self._created = int(time.time())

    @abstractmethod
    def _whole(self, choices: list[Delta]) -> Envelope: ...

    @abstractmethod
    def _chunks(self, delta: Delta) -> list[Envelope]: ...

    async def send(self, exchange: Exchange) -> None:
        with self._service.generate(self._checked, self._body.stream, exchange.owner) as generation:
            if self._body.stream:
                await self._stream(exchange, generation)
            else:
                choices = await generation.whole()
                whole = await exchange.prepare(lambda: self._whole(choices), is_large(choices))
                whole.usage = self._total_usage(generation)
                await exchange.send_json(whole)

    def rendered(self) -> list[dict[str, object]]:
        """What would run, in place of running it."""
        job, model = self._checked.job, self._service.model_name
        if any(prompt.images for prompt in job.prompts):
            raise RequestError("Token ids cannot carry images. /tokenize counts them.", "messages")
        if job.thinking:
            name = "thinking_token_budget"
            raise RequestError(f"Sampling parameters cannot carry `{name}`. Leave it out.", name)
        params = _given(asdict(job.params)) | _given(
            {
                "structured_outputs": job.form and _given(vars(job.form.asked)),
                "structured_outputs_after": (job.form and job.form.starts_after) or None,
                "cache_salt": job.cache_salt or None,
                "priority": job.priority or None,
            }
        )
        return [{"model": model, "token_ids": p, "sampling_params": params} for p in self._prompts]

    async def _stream(self, exchange: Exchange, generation: Generation) -> None:
        await generation.accepted()
        await exchange.start_events()
        async for deltas in generation.deltas():
            write = functools.partial(self._events, deltas, generation)
            await exchange.send_events(await in_thread(write) if is_large(deltas) else write())
        totals = b""
        if self._body.stream_options.include_usage:
            chunk = self._envelope([])
            chunk.usage = self._total_usage(generation)
            totals = data_event(chunk)
        await exchange.send_events(totals + END_OF_STREAM, is_last=True)

    def _events(self, deltas: list[Delta], generation: Generation) -> bytes:
        options, events = self._body.stream_options, []
        for delta in deltas:
            for chunk in self._chunks(delta):
                if options.include_usage and options.continuous_usage_stats:
                    chunk.usage = _usage([generation.completions[delta.index]], 1)
                events.append(data_event(chunk))
        return b"".join(events)

    def _envelope(self, choices: list[msgspec.Struct]) -> Envelope:
        kind = self.chunk_object if self._body.stream else self.whole_object
        return Envelope(self._id, kind, self._created, self._service.model_name, choices)

    def _ids_if_asked(self, tokens: Sequence[int]) -> Sequence[int] | UnsetType:
        return tokens if self._body.return_token_ids else UNSET

    def _total_usage(self, generation: Generation) -> dict[str, int | dict[str, int]]:
        return _usage(generation.completions, self._params.n)


def _given(fields: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _usage(completions: list[Completion], per_prompt: int) -> dict[str, int | dict[str, int]]:
    """A prompt counts once, however many choices it has."""
    firsts = completions[::per_prompt]
    prompt_tokens = sum(len(first.request.prompt) for first in firsts)
    completion_tokens = sum(len(completion.tokens) for completion in completions)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(first.cached_tokens for first in firsts)},
    }
