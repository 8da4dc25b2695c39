"""`/inference/v1/generate`: token ids in, token ids out."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec.structs import asdict, replace

from inspan.core.errors import RequestError
from inspan.core.protocol.request import FinishReason
from inspan.front.requests.completion import Delta
from inspan.front.requests.params import Count, Form
from inspan.front.requests.prompts import Priority, Prompt
from inspan.server.body import Body, Label, parse_body
from inspan.server.endpoint import Route
from inspan.server.exchange import Exchange
from inspan.server.openai.generation_body import GenerationBody, StreamOptions
from inspan.server.openai.logprobs import TokenNames, chat_logprobs, vllm_prompt_logprobs
from inspan.server.openai.reply import Envelope, Reply
from inspan.server.service import Service

_LONGEST_MARKER = 256


class GenerateBody(Body, kw_only=True):
    """What the `/render` routes return. `sampling_params` has the fields of SamplingParams."""

    unsupported: ClassVar[Mapping[str, Collection[object]]] = {
        "features": (),
        "kv_transfer_params": ({},),
    }

    token_ids: list[int]
    sampling_params: dict[str, Any] = msgspec.field(default_factory=dict)
    model: str = ""
    request_id: Label = ""
    cache_salt: Label = ""
    priority: Priority = 0
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class _Sampling(GenerationBody, kw_only=True):
    least_tokens: ClassVar[int] = 0

    logprobs: Count | None = None
    prompt_logprobs: Count | None = None
    detokenize: bool = True
    structured_outputs_after: Annotated[str, msgspec.Meta(max_length=_LONGEST_MARKER)] = ""

    def form(self) -> Form | None:
        form = super().form()
        if self.structured_outputs_after and not form:
            name = "structured_outputs_after"
            raise RequestError(f"`{name}` needs `structured_outputs`.", name)
        return form and Form(form.asked, form.field, self.structured_outputs_after)


class _Choice(msgspec.Struct, gc=False):
    index: int
    token_ids: Sequence[int]
    logprobs: dict[str, object] | None
    finish_reason: FinishReason | None


class _Envelope(Envelope, gc=False):
    request_id: str = ""


class _TokenReply(Reply):
    id_prefix = "generate-tokens"
    whole_object = chunk_object = "token_completion"

    def __init__(self, service: Service, body: GenerateBody) -> None:
        sampling = replace(
            parse_body(body.sampling_params, _Sampling),
            request_id=body.request_id,
            stream=body.stream,
            stream_options=body.stream_options,
        )
        sampling.cache_salt = body.cache_salt or sampling.cache_salt
        sampling.priority = body.priority or sampling.priority
        job = sampling.job(
            None,
            logprobs=sampling.logprobs,
            prompt_logprobs=sampling.prompt_logprobs,
            detokenize=sampling.detokenize and bool(sampling.stop),  # nothing else needs text
        )
        service.require_room(body.token_ids, "token_ids", sampling.token_limit, "max_tokens")
        super().__init__(service, sampling, job._replace(prompts=[Prompt(body.token_ids)]))
        self._names = TokenNames(service.front.model.tokenizer, as_ids=True)

    def _whole(self, choices: list[Delta]) -> Envelope:
        reply = self._envelope([self._choice(delta) for delta in choices])
        scores, top_count = choices[0].prompt_logprobs, self._params.prompt_logprobs
        if scores is not None and top_count is not None:
            prompt = self._prompts[0]
            reply.prompt_logprobs = vllm_prompt_logprobs(self._names, prompt, scores, top_count)
        return reply

    def _chunks(self, delta: Delta) -> list[Envelope]:
        return [self._whole([delta])]

    def _envelope(self, choices: list[msgspec.Struct]) -> _Envelope:
        common = asdict(super()._envelope(choices))
        return _Envelope(**common, request_id=self._body.request_id or self._id)

    def _choice(self, delta: Delta) -> _Choice:
        choice = _Choice(delta.index, delta.tokens, None, delta.finish_reason)
        if delta.logprobs is not None:
            choice.logprobs = chat_logprobs(self._names, delta.tokens, delta.logprobs)
        return choice


async def generate(service: Service, exchange: Exchange) -> None:
    """Continues a prompt of token ids, and answers with token ids."""
    body = await exchange.parse(GenerateBody)
    reply = await exchange.prepare(lambda: _TokenReply(service, body))
    await reply.send(exchange)


ROUTES = [Route("POST", "/inference/v1/generate", generate, GenerateBody)]
