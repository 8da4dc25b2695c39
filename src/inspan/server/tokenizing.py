"""`/tokenize`, `/detokenize` and `/tokenizer_info`."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar

import msgspec
from starlette.datastructures import QueryParams

from inspan.core.errors import RequestError
from inspan.server.body import Body
from inspan.server.chat.turn import open_turns
from inspan.server.endpoint import Route
from inspan.server.exchange import Exchange
from inspan.server.openai.chat_body import ChatBody
from inspan.server.service import Service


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
    body = await exchange.parse(TokenizeBody)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either `prompt` or `messages`.", "prompt")
    if (text := body.prompt) is not None:
        adds_special = body.add_special_tokens is not False
        prompt = await exchange.prepare(lambda: service.front.admission.encode(text, adds_special))
    else:
        chat = await exchange.parse(_TokenizedChat)
        service.require_messages(len(chat.messages), "messages")
        (turn,) = await open_turns(service, exchange, lambda: [chat.chat(chat.messages)])
        prompt = turn.prompt
    pieces = map(service.front.model.require_tokenizer("prompt").piece, prompt.tokens)
    spellings = await exchange.prepare(lambda: list(pieces)) if body.return_token_strs else None
    await exchange.send_json(
        {
            "count": len(prompt.tokens),
            "max_model_len": service.front.capacity.max_model_len,
            "tokens": prompt.tokens,
            "token_strs": spellings,
        }
    )


async def detokenize(service: Service, exchange: Exchange) -> None:
    """The text of some tokens, special ones included."""
    body = await exchange.parse(DetokenizeBody)
    model = service.front.model
    if (highest := max(body.tokens, default=0)) >= model.spec.vocab_size:
        known = f"The model's are 0 to {model.spec.vocab_size - 1}."
        raise RequestError(f"`tokens` has the token id {highest}. {known}", "tokens")
    decode = model.require_tokenizer("tokens").decode
    await exchange.send_json({"prompt": await exchange.prepare(lambda: decode(body.tokens))})


async def describe(service: Service, exchange: Exchange) -> None:
    """The special tokens and the chat template of the first model, or of `?model=NAME`."""
    name = QueryParams(exchange.scope["query_string"]).get("model", "")
    front = service.catalog.find_ready(name).front
    template = front.model.chat_template
    await exchange.send_json(
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **front.model.require_tokenizer("model").named_tokens,
            "model_max_length": front.capacity.max_model_len,
            "chat_template": template.source if template else None,
        }
    )


ROUTES = [
    Route("GET", "/tokenizer_info", describe),
    Route("POST", "/tokenize", tokenize, TokenizeBody),
    Route("POST", "/detokenize", detokenize, DetokenizeBody),
]
