"""`/tokenize` and `/detokenize`."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar

import msgspec

from inspan.core.errors import RequestError
from inspan.server.body import Body, parse_body
from inspan.server.chat.turn import Turn
from inspan.server.endpoint import Route
from inspan.server.exchange import Exchange
from inspan.server.openai.chat_body import ChatBody
from inspan.server.service import Service

_MOST_TOKENS = 1 << 21  # beyond any context, and a bound on the memory that one request takes


class TokenizeBody(Body, kw_only=True):
    """Either `prompt`, or `messages` with any other fields of a chat completion."""

    harmless: ClassVar[Collection[str]] = {
        *ChatBody.__struct_fields__,
        *ChatBody.harmless,
        *ChatBody.unsupported,
    } - {"model", "messages", "add_special_tokens"}

    model: str = ""
    prompt: str | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None  # true for a prompt, and false for messages
    return_token_strs: bool = False


class _TokenizedChat(ChatBody, kw_only=True):
    harmless: ClassVar[Collection[str]] = (*ChatBody.harmless, "return_token_strs")


class DetokenizeBody(Body, kw_only=True):
    model: str = ""
    tokens: list[Annotated[int, msgspec.Meta(ge=0)]]


async def tokenize(service: Service, exchange: Exchange) -> None:
    """The tokens that the model would be given, even if they are more than it takes."""

    def work() -> dict[str, object]:
        body = parse_body(exchange.body, TokenizeBody)
        service.require_model(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("Give either `prompt` or `messages`.", "prompt")
        if body.prompt is not None:
            tokens = service.encode(body.prompt, body.add_special_tokens is not False)
        else:
            chat = parse_body(exchange.body, _TokenizedChat)
            tokens = Turn(service, chat.chat(chat.messages)).prompt
        piece = service.front.model.require_tokenizer("prompt").piece
        return {
            "count": len(tokens),
            "max_model_len": service.front.capacity.max_model_len,
            "tokens": tokens,
            "token_strs": list(map(piece, tokens)) if body.return_token_strs else None,
        }

    await exchange.send_json(await exchange.prepare(work))


async def detokenize(service: Service, exchange: Exchange) -> None:
    """The text of some tokens, special ones included."""

    def work() -> str:
        body = parse_body(exchange.body, DetokenizeBody)
        service.require_model(body.model)
        model = service.front.model
        if (highest := max(body.tokens, default=0)) >= model.spec.vocab_size:
            known = f"The model's are 0 to {model.spec.vocab_size - 1}."
            raise RequestError(f"`tokens` has the token id {highest}. {known}", "tokens")
        if len(body.tokens) > _MOST_TOKENS:
            raise RequestError(f"`tokens` may have {_MOST_TOKENS:,} ids. Split it.", "tokens")
        return model.require_tokenizer("tokens").decode(body.tokens)

    await exchange.send_json({"prompt": await exchange.prepare(work)})


ROUTES = [
    Route("POST", "/tokenize", tokenize, TokenizeBody),
    Route("POST", "/detokenize", detokenize, DetokenizeBody),
]
