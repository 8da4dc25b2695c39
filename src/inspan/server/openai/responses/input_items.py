"""A response's input, as the pages of a list."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from inspan.core.errors import RequestError
from inspan.server.openai.responses.items import Item


class Paging(msgspec.Struct):
    after: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def page_of(items: Sequence[Item], response_id: str, paging: Paging) -> dict[str, object]:
    digits = response_id.removeprefix("resp_")
    listed = [_listed(item, f"in_{digits}_{index}") for index, item in enumerate(items)]
    if paging.order == "desc":
        listed.reverse()
    if paging.after is not None:
        ids = [item["id"] for item in listed]
        if paging.after not in ids:
            raise RequestError("`after` must be the id of one of the input items.", "after")
        del listed[: len(ids) - ids[::-1].index(paging.after)]  # a client may repeat an id
    data = listed[: paging.limit]
    return {
        "object": "list",
        "data": data,
        "first_id": data[0]["id"] if data else None,
        "last_id": data[-1]["id"] if data else None,
        "has_more": len(listed) > paging.limit,
    }


def _listed(item: Item, own_id: str) -> Item:
    """With what a request may leave out."""
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    item = {"status": "completed", **item, "type": kind, "id": item.get("id") or own_id}
    if kind == "message" and isinstance(text := item.get("content"), str):
        part: Item = {"type": "input_text", "text": text}
        if item["role"] == "assistant":
            part |= {"type": "output_text", "annotations": []}
        item["content"] = [part]
    return item
