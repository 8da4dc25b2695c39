"""The routes that change the number of replicas."""

import asyncio
from typing import Annotated

import msgspec

from inspan.core.errors import Cause, InspanError
from inspan.server.body import Body
from inspan.server.endpoint import Route
from inspan.server.errors import HttpError
from inspan.server.exchange import Exchange
from inspan.server.service import Service

_CALLERS_FAULT = (Cause.BAD_SETTING, Cause.NOT_ENOUGH_GPUS)


class ScaleBody(Body, kw_only=True):
    harmless = ("drain_timeout",)  # requests move to another replica, so none is waited for

    new_data_parallel_size: Annotated[int, msgspec.Meta(ge=1, le=256)]


async def scale(service: Service, exchange: Exchange) -> None:
    count = (await exchange.parse(ScaleBody)).new_data_parallel_size
    if len(service.catalog.services) > 1:
        message = "Several models divide the devices as they start, so none can be scaled."
        raise HttpError(400, f"{message} Give each its --data-parallel-size in --config.")
    try:
        await asyncio.shield(service.front.scale(count))  # a disconnect must not leave it half done
    except InspanError as error:
        if error.cause not in _CALLERS_FAULT:
            raise
        raise HttpError(400, str(error), param="new_data_parallel_size", code=error.cause) from None
    await exchange.send_json({"message": f"Scaled to {count} data parallel engines"})


async def is_scaling(service: Service, exchange: Exchange) -> None:
    await exchange.send_json({"is_scaling_elastic_ep": service.front.is_scaling})


ROUTES = [
    Route("POST", "/scale_elastic_ep", scale, ScaleBody),
    Route("POST", "/is_scaling_elastic_ep", is_scaling),
    Route("GET", "/is_scaling_elastic_ep", is_scaling),
]
