"""What the page's chat asks for besides the API. These routes are private."""

from typing import Annotated

import msgspec

from inspan.core.errors import InspanError
from inspan.server.body import Body
from inspan.server.endpoint import Route
from inspan.server.exchange import Exchange
from inspan.server.page.markdown import blocks
from inspan.server.service import Service


class MarkdownBody(Body, kw_only=True):
    text: Annotated[str, msgspec.Meta(max_length=1 << 16)]  # the page shows more as plain text


async def markdown(service: Service, exchange: Exchange) -> None:
    text = (await exchange.parse(MarkdownBody)).text
    await exchange.send_json(await exchange.prepare(lambda: blocks(text), is_large=True))


async def offer(service: Service, exchange: Exchange) -> None:
    """What the chat may send now: each name with its model's, and images to `?model=`."""
    try:
        service.catalog.loader.require_started()
    except InspanError:
        await exchange.send_json({})
        return
    catalog = service.catalog
    takes_images = catalog.meant_by(exchange.scope)[0].front.model.images is not None
    names = {name: one.resident.name for name, one in catalog.by_name().items()}
    await exchange.send_json({"names": list(names.items()), "takes_images": takes_images})


ROUTES = [
    Route("POST", "/page/markdown", markdown, MarkdownBody),
    Route("GET", "/page/offer", offer),
]
