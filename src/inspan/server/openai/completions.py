"""`/v1/completions`, and `/v1/completions/render`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import msgspec
from msgspec import UNSET, UnsetType

from inspan.core.errors import RequestError
from inspan.core.protocol.request import FinishReason, TokenLogprobs
from inspan.front.requests.completion import Delta
from inspan.front.requests.params import Count
from inspan.front.requests.prompts import Job, Prompt
from inspan.server.endpoint import Route
from inspan.server.exchange import Exchange
from inspan.server.openai.generation_body import GenerationBody
from inspan.server.openai.logprobs import (
    LegacyLogprobs,
    TokenNames,
    spelled,
    vllm_prompt_logprobs,
    with_top,
)
from inspan.server.openai.reply import Envelope, Reply
from inspan.server.service import Service

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(GenerationBody, kw_only=True):
    unsupported: ClassVar[Mapping[str, Collection[object]]] = {
        **GenerationBody.unsupported,
        "prompt_embeds": (),
        "suffix": ("",),
    }

    least_tokens: ClassVar[int] = 0

    prompt: str | list[Any]
    echo: bool = False
    logprobs: Count | None = None
    prompt_logprobs: Count | None = None
    add_special_tokens: bool = True


class _Choice(msgspec.Struct, gc=False):
    index: int
    text: str
    logprobs: dict[str, list[object]] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    token_ids: Sequence[int] | UnsetType
    prompt_token_ids: Sequence[int] | UnsetType = UNSET
    prompt_logprobs: object = UNSET


class _CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _body: CompletionBody

    def __init__(self, service: Service, body: CompletionBody) -> None:
        job = _job(body)
        self._given = _as_batch(body.prompt)
        prompts = _tokenized_prompts(service, body, self._given)
        super().__init__(service, body, job._replace(prompts=prompts))
        self._names = TokenNames(service.front.model.tokenizer, body.return_tokens_as_token_ids)
        self._begun: dict[int, LegacyLogprobs] = {}

    def _whole(self, choices: list[Delta]) -> Envelope:
        return self._envelope([self._choice(delta) for delta in choices])

    def _chunks(self, delta: Delta) -> list[Envelope]:
        return [self._envelope([self._choice(delta)])]

    def _choice(self, delta: Delta) -> _Choice:
        index, tokens = delta.index, self._ids_if_asked(delta.tokens)
        choice = _Choice(index, delta.text, None, delta.finish_reason, delta.stop_reason, tokens)
        if index not in self._begun:
            self._begun[index] = LegacyLogprobs(self._names, self._params.skip_special_tokens)
            self._add_prompt(choice, delta.prompt_logprobs or [])
        if delta.logprobs is not None:
            echoed = choice.logprobs or {}
            own = self._begun[index].of(delta.tokens, delta.logprobs)
            choice.logprobs = {name: echoed.get(name, []) + values for name, values in own.items()}
        return choice

    def _add_prompt(self, choice: _Choice, scores: list[TokenLogprobs]) -> None:
        body, which = self._body, choice.index // self._params.n
        given, tokens = self._given[which], self._prompts[which]
        choice.prompt_token_ids = self._ids_if_asked(tokens)
        if (top_count := body.prompt_logprobs) is not None:
            choice.prompt_logprobs = vllm_prompt_logprobs(self._names, tokens, scores, top_count)
        if body.echo:
            tokenizer = self._names.tokenizer
            text = given if isinstance(given, str) else "".join(spelled(tokenizer, tokens))
            choice.text = text + choice.text
            if body.logprobs is not None:
                scores = with_top(scores, body.logprobs)
                choice.logprobs = self._begun[choice.index].of_prompt(tokens, scores, text)


async def complete(service: Service, exchange: Exchange) -> None:
    reply = await _reply(service, exchange)
    await reply.send(exchange)


async def render(service: Service, exchange: Exchange) -> None:
    """The tokens of each prompt and the sampling that it would get, without running it."""
    reply = await _reply(service, exchange)
    await exchange.send_json(reply.rendered())


async def _reply(service: Service, exchange: Exchange) -> Reply:
    body = await exchange.parse(CompletionBody)
    return await exchange.prepare(lambda: _CompletionReply(service, body))


def _job(body: CompletionBody) -> Job:
    counts = (body.prompt_logprobs, body.logprobs if body.echo else None)
    scored = max((count for count in counts if count is not None), default=None)
    default_limit = max(_DEFAULT_MAX_TOKENS, body.min_tokens)
    return body.job(default_limit, logprobs=body.logprobs, prompt_logprobs=scored)


def _tokenized_prompts(
    service: Service, body: CompletionBody, given: list[str | list[int]]
) -> list[Prompt]:
    service.require_choices(len(given), body.n, "prompt")
    if len(given) > 1:
        size = sum(len(one.encode(errors="replace")) for one in given if isinstance(one, str))
        service.backlog.require_batch(size, body.n, "prompt")
    encode, prompts = service.front.admission.encode, []
    for one in given:
        prompt = encode(one, body.add_special_tokens) if isinstance(one, str) else Prompt(one)
        service.require_room(prompt.tokens, "prompt", body.token_limit, body.token_limit_field)
        prompts.append(prompt)
    return prompts


def _as_batch(prompt: str | list[Any]) -> list[str | list[int]]:
    is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    try:
        return msgspec.convert([prompt] if is_one else prompt, list[str | list[int]])
    except msgspec.ValidationError:
        raise RequestError(
            "`prompt` must be a string, a list of token ids, or a list of either.", "prompt"
        ) from None


ROUTES = [
    Route("POST", "/v1/completions", complete, CompletionBody),
    Route("POST", "/v1/completions/render", render, CompletionBody),
]
