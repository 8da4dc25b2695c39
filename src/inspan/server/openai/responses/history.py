"""The conversation that a response answers: the stored part, and then the request's own."""

from typing import NamedTuple

import msgspec

from inspan.core.errors import RequestError
from inspan.core.limits import Limits, which_limit
from inspan.server.exchange import Exchange
from inspan.server.openai.responses.body import ResponsesBody
from inspan.server.openai.responses.items import Item, add_items
from inspan.server.openai.responses.response import response_of_item
from inspan.server.openai.responses.store import Store
from inspan.server.service import Service
from inspan.text.conversation import Message, plain_messages


class History(NamedTuple):
    given: list[Message]  # to be stored, where an image is its URL
    loaded: list[Message]  # the same, where an image is its picture
    is_large: bool  # perhaps, however small the body was


async def load_history(
    service: Service, exchange: Exchange, body: ResponsesBody, store: Store
) -> History:
    def read() -> tuple[list[Message], list[Message]]:
        service.require_messages(len(body.items), "input")
        messages: list[Message] = []
        if body.previous_response_id:
            previous = store.get(body.previous_response_id, "previous_response_id")
            messages = msgspec.json.decode(previous.history)
        add_items(messages, body.items, References(store, service.limits).item)
        if not messages:
            raise RequestError("`input` must be text, or a list of at least one item.", "input")
        return messages, plain_messages(messages)

    goes_on = bool(body.previous_response_id)
    given, loaded = await exchange.prepare(read, goes_on)
    images = service.images_of(loaded)
    await service.front.admission.load_pictures([images], exchange.owner)
    return History(given, loaded, goes_on or bool(images))


class References:
    """One request's. A short id can stand for a long item, so what they bring is bounded."""

    def __init__(self, store: Store, limits: Limits) -> None:
        self._store = store
        self._room = self._most = limits.body_bytes
        self._found: dict[str, bytes] = {}

    def item(self, item_id: str) -> Item:
        if item_id not in self._found:
            stored = self._store.get(response_of_item(item_id), "input")
            items: list[Item] = msgspec.json.decode(stored.response)["output"]
            self._found |= {item["id"]: msgspec.json.encode(item) for item in items}
        if item_id not in self._found:
            raise RequestError(f"No stored item has the id {item_id[:80]!r}.", "input")
        self._room -= len(self._found[item_id])
        if self._room < 0:
            message = f"The items that `input` refers to come to over {self._most:,} bytes."
            raise RequestError(f"{message} {which_limit('body_bytes')}", "input")
        item: Item = msgspec.json.decode(self._found[item_id])
        return item
