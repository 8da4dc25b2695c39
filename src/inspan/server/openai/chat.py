"""`/v1/chat/completions`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import UNSET, UnsetType

from inspan.core.errors import RequestError
from inspan.core.request import FinishReason
from inspan.front.completion import Delta
from inspan.front.params import MAX_LOGPROBS
from inspan.server.body import parse_body
from inspan.server.endpoint import Route
from inspan.server.exchange import Exchange
from inspan.server.openai.generation_body import GenerationBody
from inspan.server.openai.logprobs import TokenNames, chat_logprobs
from inspan.server.openai.reply import Envelope, Reply
from inspan.server.service import Service


class ChatBody(GenerationBody, kw_only=True):
    unsupported: ClassVar[Mapping[str, Collection[object]]] = {
        **GenerationBody.unsupported,
        "audio": (),
        "chat_template": (),
        "continue_final_message": (False,),
        "documents": ([],),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "include_reasoning": (True,),
        "mm_processor_kwargs": ({},),
        "modalities": (["text"],),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "verbosity": ("medium",),
        "web_search_options": (),
    }
    harmless: ClassVar[Collection[str]] = (
        *GenerationBody.harmless,
        "parallel_tool_calls",
        "prediction",
    )

    messages: list[Any]
    logprobs: bool = False
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)] = 0
    add_generation_prompt: bool = True
    add_special_tokens: bool = False  # the template writes them
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    reasoning_effort: str | None = None


class _Message(msgspec.Struct, gc=False, kw_only=True):
    role: str | UnsetType = UNSET
    content: str


class _Choice(msgspec.Struct, gc=False, kw_only=True):
    index: int
    message: _Message | UnsetType = UNSET
    delta: _Message | UnsetType = UNSET
    logprobs: dict[str, object] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    token_ids: Sequence[int] | UnsetType = UNSET


class _ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        params = body.sampling_params(body.top_logprobs if body.logprobs else None, None)
        super().__init__(service, body, [_tokenized_prompt(service, body)], params)
        self._names = TokenNames(service.front.model.tokenizer, body.return_tokens_as_token_ids)
        self._begun: set[int] = set()

    def _whole(self, choices: list[Delta]) -> Envelope:
        whole = self._envelope([])
        whole.prompt_token_ids = self._ids_if_asked(self._prompts[0])
        for delta in choices:
            choice = self._choice(delta)
            choice.message = _Message(role="assistant", content=delta.text)
            whole.choices.append(choice)
        return whole

    def _chunks(self, delta: Delta) -> list[Envelope]:
        choice = self._choice(delta)
        choice.delta = _Message(content=delta.text)
        if delta.index in self._begun:
            return [self._envelope([choice])]
        # The role waits for the first token, since load testers time the first chunk.
        self._begun.add(delta.index)
        role = _Choice(index=delta.index, delta=_Message(role="assistant", content=""))
        opening = self._envelope([role])
        opening.prompt_token_ids = self._ids_if_asked(self._prompts[0])
        return [opening, self._envelope([choice])]

    def _choice(self, delta: Delta) -> _Choice:
        choice = _Choice(
            index=delta.index,
            finish_reason=delta.finish_reason,
            stop_reason=delta.stop_reason,
            token_ids=self._ids_if_asked(delta.tokens),
        )
        if delta.logprobs is not None:
            choice.logprobs = chat_logprobs(self._names, delta.tokens, delta.logprobs)
        return choice


async def chat(service: Service, exchange: Exchange) -> None:
    def prepare() -> Reply:
        body = parse_body(exchange.body, ChatBody)
        service.require_model(body.model)
        return _ChatReply(service, body)

    reply = await exchange.prepare(prepare)
    await reply.send(exchange)


def _tokenized_prompt(service: Service, body: ChatBody) -> list[int]:
    effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
    variables = effort | body.chat_template_kwargs
    text = service.front.model.render_chat(body.messages, body.add_generation_prompt, variables)
    tokens = service.encode(text, body.add_special_tokens)
    service.require_room(tokens, "messages", body.token_limit, body.token_limit_field)
    return tokens


ROUTES = [Route("POST", "/v1/chat/completions", chat)]
