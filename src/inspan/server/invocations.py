"""`/invocations`, the one route to which SageMaker sends every request."""

from typing import Any

from inspan.server.body import Body
from inspan.server.endpoint import Route
from inspan.server.exchange import Exchange
from inspan.server.openai import chat, completions
from inspan.server.service import Service


class InvocationBody(Body, kw_only=True):
    """The body of a chat completion, or of a completion."""

    model: str = ""
    messages: list[Any] | None = None
    prompt: str | list[Any] | None = None


async def invoke(service: Service, exchange: Exchange) -> None:
    """A chat completion if the body has `messages`, and otherwise a completion."""
    is_chat = (await exchange.fields()).get("messages") is not None
    await (chat.chat if is_chat else completions.complete)(service, exchange)


ROUTES = [Route("POST", "/invocations", invoke, InvocationBody)]
