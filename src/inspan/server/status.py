"""The routes that say how the server is."""

from inspan import __version__
from inspan.core.errors import InspanError
from inspan.server.endpoint import Route
from inspan.server.errors import HttpError
from inspan.server.exchange import Exchange
from inspan.server.service import Service

_HEALTH_SECONDS = 30.0  # a long prompt's step on a small CPU takes this order of time


async def health(service: Service, exchange: Exchange) -> None:
    try:
        await service.front.require_health(_HEALTH_SECONDS)
    except InspanError as error:
        raise HttpError(503, str(error), code=error.cause) from None
    await exchange.send_json({"state": service.front.state})


async def status(service: Service, exchange: Exchange) -> None:
    front = service.front
    replica = {
        "transport": "none",
        "workers": front.workers,
        "occupancy": front.occupancy,
        "capacity": front.capacity if front.workers else None,
    }
    await exchange.send_json(
        {
            "state": front.state,
            "restarts": 0,
            "model": service.model_name,
            "version": __version__,
            "replicas": [replica],
        }
    )


ROUTES = [Route("GET", "/health", health), Route("GET", "/status", status)]
