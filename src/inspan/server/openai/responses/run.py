"""Making one response: for the request that waits on it, or in the background."""

import asyncio
import bisect
import contextlib
import functools
from collections.abc import AsyncIterator

import msgspec

from inspan.core.abandon import in_thread
from inspan.core.errors import RequestError
from inspan.front.requests.completion import Delta, Generation
from inspan.front.requests.prompts import PromptTooLong
from inspan.server.chat.turn import Turn, prompt_text
from inspan.server.errors import as_http_error
from inspan.server.exchange import Exchange, named_event
from inspan.server.openai.logprobs import is_large
from inspan.server.openai.responses.body import ResponsesBody
from inspan.server.openai.responses.history import History
from inspan.server.openai.responses.items import FOUND_TOOLS, add_items
from inspan.server.openai.responses.response import Json, Response
from inspan.server.openai.responses.store import Store, Stored
from inspan.server.openai.responses.tools import Offer, offers
from inspan.server.service import Service
from inspan.text.conversation import Message
from inspan.text.tools import Tool


class Run:
    def __init__(
        self, service: Service, body: ResponsesBody, store: Store, history: History
    ) -> None:
        if body.background and not body.store:
            raise RequestError("`background` needs `store` to be true.", "background")
        self.body = body
        self._service = service
        self._store = store
        job = body.job()
        self._history = history.given
        turn, offered = turn_of(service, body, history)
        service.require_room(turn.prompt.tokens, "input")
        self._job = service.check(turn.steer(job))
        self.response = Response(service, body, turn, offered)

    def generate(self, owner: int) -> contextlib.AbstractContextManager[Generation]:
        streams = self.body.stream or self.body.background
        return self._service.generate(self._job, streams, owner)

    async def send(self, exchange: Exchange) -> None:
        with self.generate(exchange.owner) as generation:
            if not self.body.stream:
                (delta,) = await generation.whole()
                await self._absorb(delta, generation)
                self.keep()
                await exchange.send_json(self.response.object)
                return
            await generation.accepted()
            await exchange.start_events()
            async for events in self.events(generation):
                if is_last := self.response.object["status"] != "in_progress":
                    self.keep()  # first, since the client may go on from it at once
                await exchange.send_events(b"".join(map(named_event, events)), is_last)

    async def events(self, generation: Generation) -> AsyncIterator[list[Json]]:
        yield self.response.begin()
        try:
            async for deltas in generation.deltas():
                for delta in deltas:
                    if events := await self._absorb(delta, generation):
                        yield events
        except Exception as error:
            failure = as_http_error(error)
            code = "server_error" if failure.status >= 500 else "invalid_prompt"
            yield [self.response.stop("failed", {"code": code, "message": str(failure)})]

    def keep(self, events: list[bytes] | None = None) -> None:
        if self.body.store:
            add_items(self._history, self.response.output)
            response, history = map(msgspec.json.encode, (self.response.object, self._history))
            stored = Stored(response, history, events or (), msgspec.json.encode(self.body.items))
            self._store.add(self.response.id, stored)

    async def _absorb(self, delta: Delta, generation: Generation) -> list[Json]:
        """One in the background stays on the loop, where it may be cancelled, and never lags."""
        absorb = functools.partial(self.response.absorb, delta, generation.completions[0])
        is_slow = is_large([delta]) and not self.body.background
        return await in_thread(absorb) if is_slow else absorb()


def turn_of(
    service: Service, body: ResponsesBody, history: History
) -> tuple[Turn, dict[str, Offer]]:
    """With the tools that it offers, by the names that the model sees."""
    found = [tool for message in history.loaded for tool in message.pop(FOUND_TOOLS, ())]
    offered = {offer.tool.name: offer for offer in offers([*body.tools, *found])}
    tools = [offer.tool for offer in offered.values()]
    return _turn_that_fits(service, body, history.loaded, tools), offered


def _turn_that_fits(
    service: Service, body: ResponsesBody, history: list[Message], tools: list[Tool]
) -> Turn:
    """With `truncation`, the oldest exchanges are left out until there is room to answer."""
    limit = service.front.capacity.max_model_len
    longest = limit - min(body.max_output_tokens or limit, limit // 4)

    @functools.cache
    def turn_from(start: int) -> Turn:
        rules = [m for m in history[:start] if m["role"] in ("system", "developer")]
        service.require_messages(len(rules) + len(history) - start, "input")
        chat = body.chat([*rules, *history[start:]], tools)
        return Turn(service, chat, prompt_text(service, chat))

    def has_room(start: int) -> bool:
        try:
            return len(turn_from(start).prompt.tokens) <= longest
        except PromptTooLong:
            return False

    starts = [index for index, message in enumerate(history) if message["role"] == "user"]
    if body.truncation == "disabled" or not starts or has_room(0):
        return turn_from(0)
    return turn_from(starts[bisect.bisect_left(starts[:-1], True, key=has_room)])


class BackgroundRun:
    """Goes on without its request. Any number of streams may follow its events."""

    def __init__(self, run: Run, generation: Generation, cleanup: contextlib.ExitStack) -> None:
        self.run = run
        self._events: list[bytes] = []
        self._changed = asyncio.Event()
        self._has_ended = False
        self._cleanup = cleanup
        self._task = asyncio.create_task(self._work(generation))

    def cancel(self) -> None:
        self._task.cancel()
        self._note([self.run.response.stop("cancelled")])

    async def follow(self, exchange: Exchange, first: int) -> None:
        await exchange.start_events()
        while not self._has_ended:
            changed, events = self._changed, self._events[first:]
            first += len(events)
            await exchange.send_events(b"".join(events))
            await changed.wait()
        await exchange.send_events(b"".join(self._events[first:]), is_last=True)

    async def _work(self, generation: Generation) -> None:
        async for events in self.run.events(generation):
            self._note(events)

    def _note(self, events: list[Json]) -> None:
        if self.run.body.stream:
            self._events += map(named_event, events)
        if self.run.response.object["status"] != "in_progress":
            self._has_ended = True
            self.run.keep(self._events)
            self._cleanup.close()
        self._changed.set()
        self._changed = asyncio.Event()
