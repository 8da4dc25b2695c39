"""`/v1/responses`, `/v1/responses/{id}` and `/v1/responses/{id}/cancel`."""

import contextlib
from collections import defaultdict

import msgspec
from starlette.datastructures import QueryParams

from inspan.core.errors import RequestError
from inspan.server.endpoint import Route
from inspan.server.errors import HttpError
from inspan.server.exchange import Exchange
from inspan.server.openai.responses.body import ResponsesBody
from inspan.server.openai.responses.history import load_history
from inspan.server.openai.responses.run import BackgroundRun, Run
from inspan.server.openai.responses.store import Store
from inspan.server.service import Service

_MOST_IN_BACKGROUND = 1024
_stores: defaultdict[int, Store] = defaultdict(lambda: Store(_stores.values()))  # by owner
_in_background: defaultdict[int, dict[str, BackgroundRun]] = defaultdict(dict)


class _Query(msgspec.Struct):
    stream: bool = False
    starting_after: int = -1


async def create(service: Service, exchange: Exchange) -> None:
    """Answers a conversation, in the form of OpenAI's Responses API."""
    body = await exchange.parse(ResponsesBody)
    if body.previous_response_id in _in_background[exchange.owner]:
        raise RequestError("The previous response has not ended yet.", "previous_response_id")
    service.front.admission.top_count(body.top_logprobs, "top_logprobs")
    store = _stores[exchange.owner]
    history = await load_history(service, exchange, body, store)
    run = await exchange.prepare(lambda: Run(service, body, store, history), history.is_large)
    await (_start_in_background(service, run, exchange) if body.background else run.send(exchange))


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
    try:
        given = dict(QueryParams(exchange.scope["query_string"]))
        query = msgspec.convert(given, _Query, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f"The query is wrong. {error}.") from None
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


ROUTES = [
    Route("POST", "/v1/responses", create, ResponsesBody),
    Route("GET", "/v1/responses/{response_id}", retrieve),
    Route("POST", "/v1/responses/{response_id}/cancel", cancel),
]
