"""`/v1/completions`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import msgspec
from msgspec import UNSET, UnsetType

from inspan.core.errors import RequestError
from inspan.core.request import FinishReason
from inspan.front.completion import Delta
from inspan.front.params import MAX_CHOICES
from inspan.server.body import parse_body
from inspan.server.endpoint import Route
from inspan.server.exchange import Exchange
from inspan.server.openai.generation_body import GenerationBody
from inspan.server.openai.logprobs import LegacyLogprobs, TokenNames
from inspan.server.openai.reply import Envelope, Reply
from inspan.server.service import Service

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(GenerationBody, kw_only=True):
    unsupported: ClassVar[Mapping[str, Collection[object]]] = {
        **GenerationBody.unsupported,
        "prompt_embeds": (),
        "suffix": ("",),
    }

    prompt: str | list[Any]
    logprobs: int | None = None
    add_special_tokens: bool = True


class _Choice(msgspec.Struct, gc=False):
    index: int
    text: str
    logprobs: dict[str, object] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    token_ids: Sequence[int] | UnsetType
    prompt_token_ids: Sequence[int] | UnsetType = UNSET


class _CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        params = body.sampling_params(body.logprobs, max(_DEFAULT_MAX_TOKENS, body.min_tokens))
        super().__init__(service, body, _tokenized_prompts(service, body), params)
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
            choice.prompt_token_ids = self._ids_if_asked(self._prompts[index // self._params.n])
        if delta.logprobs is not None:
            choice.logprobs = self._begun[index].of(delta.tokens, delta.logprobs)
        return choice


async def complete(service: Service, exchange: Exchange) -> None:
    def prepare() -> Reply:
        body = parse_body(exchange.body, CompletionBody)
        service.require_model(body.model)
        return _CompletionReply(service, body)

    reply = await exchange.prepare(prepare)
    await reply.send(exchange)


def _tokenized_prompts(service: Service, body: CompletionBody) -> list[list[int]]:
    given = _as_batch(body.prompt)
    if len(given) * body.n > MAX_CHOICES:
        raise RequestError(
            f"A request may ask for {MAX_CHOICES} choices in all, and this one has "
            f"{len(given)} prompts with {body.n} each. Split it.",
            "prompt",
        )
    prompts = []
    for one in given:
        tokens = service.encode(one, body.add_special_tokens) if isinstance(one, str) else one
        service.require_room(tokens, "prompt", body.token_limit, body.token_limit_field)
        prompts.append(tokens)
    return prompts


def _as_batch(prompt: str | list[Any]) -> list[str | list[int]]:
    is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    try:
        return msgspec.convert([prompt] if is_one else prompt, list[str | list[int]])
    except msgspec.ValidationError:
        raise RequestError(
            "`prompt` must be a string, a list of token ids, or a list of either.", "prompt"
        ) from None


ROUTES = [Route("POST", "/v1/completions", complete)]
