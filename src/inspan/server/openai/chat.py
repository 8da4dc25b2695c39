"""`/v1/chat/completions`, with `/batch` and `/render`."""

from inspan.core.errors import RequestError
from inspan.server.chat.turn import open_turns
from inspan.server.endpoint import Route
from inspan.server.exchange import Exchange
from inspan.server.openai.chat_body import ChatBody
from inspan.server.openai.chat_reply import ChatReply
from inspan.server.service import Service


async def chat(service: Service, exchange: Exchange) -> None:
    """Answers a conversation, which the model's chat template turns into a prompt."""
    reply = await _reply(service, exchange, is_batch=False)
    await reply.send(exchange)


async def batch(service: Service, exchange: Exchange) -> None:
    """Answers each conversation in `messages`. Choices are numbered in their order."""
    reply = await _reply(service, exchange, is_batch=True)
    await reply.send(exchange)


async def render(service: Service, exchange: Exchange) -> None:
    """The tokens of the conversation and the sampling that it would get, without running it."""
    reply = await _reply(service, exchange, is_batch=False)
    await exchange.send_json(reply.rendered()[0])


async def _reply(service: Service, exchange: Exchange, is_batch: bool) -> ChatReply:
    body = await exchange.parse(ChatBody)
    conversations = body.messages if is_batch else [body.messages]
    if not conversations or not all(isinstance(one, list) for one in conversations):
        raise RequestError("`messages` must be a list of one or more conversations.", "messages")
    service.require_choices(len(conversations), body.n, "messages")
    service.require_messages(max(map(len, conversations)), "messages")
    service.front.admission.top_count(body.top_logprobs, "top_logprobs")
    turns = await open_turns(service, exchange, lambda: body.chats(conversations), body.n)
    return await exchange.prepare(lambda: ChatReply(service, body, turns))


ROUTES = [
    Route("POST", "/v1/chat/completions", chat, ChatBody),
    Route("POST", "/v1/chat/completions/batch", batch, ChatBody),
    Route("POST", "/v1/chat/completions/render", render, ChatBody),
]
