"""`/v1/responses`, and the routes under it."""

import contextlib
from collections import defaultdict
from typing import TypeVar

import msgspec
from starlette.datastructures import Headers, QueryParams

from inspan.core.errors import RequestError
from inspan.server.endpoint import Route
from inspan.server.errors import HttpError
from inspan.server.exchange import Exchange
from inspan.server.openai.responses.body import ResponsesBody
from inspan.server.openai.responses.history import History, load_history
from inspan.server.openai.responses.input_items import Paging, page_of
from inspan.server.openai.responses.run import BackgroundRun, Run, turn_of
from inspan.server.openai.responses.store import Store
from inspan.server.service import Service

_Struct = TypeVar("_Struct", bound=msgspec.Struct)
_MOST_IN_BACKGROUND = 1024
_stores: defaultdict[int, Store] = defaultdict(lambda: Store(_stores.values()))  # by owner
_in_background: defaultdict[int, dict[str, BackgroundRun]] = defaultdict(dict)


class _Query(msgspec.Struct):
    stream: bool = False
    starting_after: int = -1


async def create(service: Service, exchange: Exchange) -> None:
    """Answers a conversation, in the form of OpenAI's Responses API."""
    body = await exchange.parse(ResponsesBody)
    # Vercel's AI SDK shows only summaries, and asks for one only from OpenAI's own models.
    if not body.reasoning.summary and "ai-sdk" in Headers(scope=exchange.scope).get(
        "user-agent", ""
    ):
        body.reasoning = msgspec.structs.replace(body.reasoning, summary="auto")
    service.front.admission.top_count(body.top_logprobs, "top_logprobs")
    store = _stores[exchange.owner]
    history = await _history(service, exchange, body)
    run = await exchange.prepare(lambda: Run(service, body, store, history), history.is_large)
    await (_start_in_background(service, run, exchange) if body.background else run.send(exchange))


async def count_input(service: Service, exchange: Exchange) -> None:
    """How many tokens the prompt of such a response would have."""
    body = await exchange.parse(ResponsesBody)
    history = await _history(service, exchange, body)
    turn, _ = await exchange.prepare(lambda: turn_of(service, body, history), history.is_large)
    count = len(turn.prompt.tokens)
    await exchange.send_json({"object": "response.input_tokens", "input_tokens": count})


async def _history(service: Service, exchange: Exchange, body: ResponsesBody) -> History:
    if body.previous_response_id in _in_background[exchange.owner]:
        raise RequestError("The previous response has not ended yet.", "previous_response_id")
    return await load_history(service, exchange, body, _stores[exchange.owner])


async def _start_in_background(service: Service, run: Run, exchange: Exchange) -> None:
    running = _in_background[exchange.owner]
    if len(running) >= _MOST_IN_BACKGROUND:
        message = f"{_MOST_IN_BACKGROUND} responses are in the background. Wait, or cancel some."
        raise HttpError(429, message, param="background", code="rate_limit_exceeded")
    with contextlib.ExitStack() as cleanup:
        service.backlog.hold(exchange.body_bytes)  # the run keeps it beyond the exchange
        cleanup.callback(service.backlog.release, exchange.body_bytes)
        generation = cleanup.enter_context(run.generate(exchange.owner))
        await generation.accepted()
        cleanup.callback(running.pop, run.response.id)
        background = BackgroundRun(run, generation, cleanup.pop_all())
        running[run.response.id] = background
    if run.body.stream:
        await background.follow(exchange, 0)
    else:
        await exchange.send_json(run.response.object)


async def retrieve(service: Service, exchange: Exchange) -> None:
    """A stored response. With `stream=true`, the events of a stream in the background."""
    response_id = exchange.scope["path_params"]["response_id"]
    query = _query(exchange, _Query)
    first = max(0, query.starting_after + 1)
    if background := _in_background[exchange.owner].get(response_id):
        if not query.stream:
            return await exchange.send_json(background.run.response.object)
        if background.run.body.stream:
            return await background.follow(exchange, first)
    else:
        stored = _stores[exchange.owner].get(response_id, "response_id")
        if not query.stream:
            return await exchange.send_json(msgspec.Raw(stored.response))
        if stored.events:
            await exchange.start_events()
            return await exchange.send_events(b"".join(stored.events[first:]), is_last=True)
    raise RequestError("Only a response with `background` and `stream` streams again.", "stream")


async def cancel(service: Service, exchange: Exchange) -> None:
    """Stops a response that is in the background."""
    response_id = exchange.scope["path_params"]["response_id"]
    if background := _in_background[exchange.owner].get(response_id):
        background.cancel()
    response = msgspec.json.decode(_stores[exchange.owner].get(response_id, "response_id").response)
    if response["status"] != "cancelled":
        message = f"The response cannot be cancelled, since it is {response['status']}."
        raise RequestError(message, "response_id")
    await exchange.send_json(response)


async def delete(service: Service, exchange: Exchange) -> None:
    """Forgets a response, and stops it if it is in the background."""
    response_id = exchange.scope["path_params"]["response_id"]
    if background := _in_background[exchange.owner].get(response_id):
        background.cancel()
    _stores[exchange.owner].delete(response_id)
    await exchange.send_json({"id": response_id, "object": "response", "deleted": True})


async def list_input(service: Service, exchange: Exchange) -> None:
    """The items of a response's own `input`. The query takes `after`, `limit` and `order`."""
    response_id, paging = exchange.scope["path_params"]["response_id"], _query(exchange, Paging)
    background = _in_background[exchange.owner].get(response_id)
    stored = b"" if background else _stores[exchange.owner].get(response_id, "response_id").input

    def page() -> object:
        items = background.run.body.items if background else msgspec.json.decode(stored)
        return page_of(items, response_id, paging)

    await exchange.send_json(await exchange.prepare(page, is_large=True))


def _query(exchange: Exchange, kind: type[_Struct]) -> _Struct:
    try:
        given = dict(QueryParams(exchange.scope["query_string"]))
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f"The query is wrong. {error}.") from None


CREATE = Route("POST", "/v1/responses", create, ResponsesBody)
ROUTES = [
    CREATE,
    Route("POST", "/v1/responses/input_tokens", count_input, ResponsesBody),
    Route("GET", "/v1/responses/{response_id}", retrieve),
    Route("DELETE", "/v1/responses/{response_id}", delete),
    Route("GET", "/v1/responses/{response_id}/input_items", list_input),
    Route("POST", "/v1/responses/{response_id}/cancel", cancel),
]
