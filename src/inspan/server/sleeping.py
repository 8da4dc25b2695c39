"""vLLM's routes that take a model off its devices and put it back."""

from typing import Literal

import msgspec
from starlette.datastructures import QueryParams

from inspan.core.errors import Cause, InspanError, RequestError
from inspan.front.residency.resident import Resident
from inspan.server.endpoint import Route
from inspan.server.errors import HttpError
from inspan.server.exchange import Exchange
from inspan.server.service import Service


class _Query(msgspec.Struct):
    level: Literal["1", "2"] = "1"
    mode: Literal["wait", "keep", "abort"] = "wait"
    tags: Literal["weights", "kv_cache", "scheduling"] = "weights"  # any wakes all of the model


async def sleep(service: Service, exchange: Exchange) -> None:
    """Frees the devices until /wake_up. Takes `?level=1|2`, `mode=wait|keep|abort` and `model`."""
    residents, query = _meant(service, exchange), _query(exchange)
    if query.mode == "abort":
        aborted = InspanError(Cause.NOT_READY, "The model was put to sleep.", "Try again later.")
        for resident in residents:
            resident.front.dispatcher.fail_all(aborted)
    await service.catalog.loader.sleep(residents, int(query.level), drains=query.mode == "wait")
    await is_sleeping(service, exchange)


async def wake_up(service: Service, exchange: Exchange) -> None:
    """Ends a /sleep, and answers once the model is loaded. Takes `?model=`."""
    residents = _meant(service, exchange)
    _query(exchange)
    await service.catalog.loader.wake(residents)
    await is_sleeping(service, exchange)


async def is_sleeping(service: Service, exchange: Exchange) -> None:
    """Whether no model is loaded, or `?model=` is not."""
    is_any_loaded = any(resident.is_loaded for resident in _meant(service, exchange))
    await exchange.send_json({"is_sleeping": not is_any_loaded})


def _meant(service: Service, exchange: Exchange) -> list[Resident]:
    if not service.options.enable_sleep_mode:
        raise HttpError(404, "This route needs the server to start with --enable-sleep-mode.")
    service.catalog.loader.require_started()
    return [one.resident for one in service.catalog.meant_by(exchange.scope)]


def _query(exchange: Exchange) -> _Query:
    try:
        return msgspec.convert(dict(QueryParams(exchange.scope["query_string"])), _Query)
    except msgspec.ValidationError as error:
        usable = "`level` is 1 or 2, `mode` wait, keep or abort, and `tags` weights or kv_cache."
        raise RequestError(f"The query is wrong: {error!s:.200}. {usable}") from None


ROUTES = [
    Route("POST", "/sleep", sleep),
    Route("POST", "/wake_up", wake_up),
    Route("GET", "/is_sleeping", is_sleeping),
]
