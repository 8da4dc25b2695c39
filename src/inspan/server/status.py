"""The routes that say how the server is."""

from inspan import __version__
from inspan.core.errors import InspanError
from inspan.front.replica import Replica
from inspan.server.endpoint import Route
from inspan.server.errors import HttpError
from inspan.server.exchange import Exchange
from inspan.server.service import Service

_HEALTH_SECONDS = 30.0  # a long prompt's step on a small CPU takes this order of time


async def health(service: Service, exchange: Exchange) -> None:
    """200 once a device has ended a step for this call."""
    try:
        await service.front.require_health(_HEALTH_SECONDS)
    except InspanError as error:
        raise HttpError(503, str(error), code=error.cause) from None
    await exchange.send_json({"state": service.front.state})


async def live(service: Service, exchange: Exchange) -> None:
    """For an orchestrator, which should not kill a start or a recovery."""
    state = service.front.state
    await exchange.send_json({"state": state}, 503 if state == "failed" else 200)


async def status(service: Service, exchange: Exchange) -> None:
    """The state, the workers, how full the server is, and the latest breakdowns."""
    front = service.front
    await exchange.send_json(
        {
            "state": front.state,
            "restarts": front.incidents.count,
            "model": service.model_name,
            "version": __version__,
            "replicas": [_describe(replica) for replica in front.replicas],
            "incidents": list(front.incidents.latest),
        }
    )


async def load(service: Service, exchange: Exchange) -> None:
    """How many choices are being computed or are waiting."""
    await exchange.send_json({"server_load": service.front.open_requests})


async def version(service: Service, exchange: Exchange) -> None:
    await exchange.send_json({"version": __version__})


def _describe(replica: Replica) -> dict[str, object]:
    ready = replica.ready
    return {
        "state": replica.state,
        "engine_pid": replica.engine_pid,
        "transport": ready.transport if ready else "none",
        "workers": ready.workers if ready and replica.state == "ready" else [],
        "occupancy": replica.occupancy,
        "capacity": ready.capacity if ready else None,
    }


ROUTES = [
    Route("GET", "/health", health),
    Route("GET", "/ping", health),
    Route("POST", "/ping", health),
    Route("GET", "/live", live),
    Route("GET", "/status", status),
    Route("GET", "/load", load),
    Route("GET", "/version", version),
]
