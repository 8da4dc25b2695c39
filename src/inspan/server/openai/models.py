"""`/v1/models`."""

from inspan.server.endpoint import Route
from inspan.server.exchange import Exchange
from inspan.server.service import Service


async def list_models(service: Service, exchange: Exchange) -> None:
    service.catalog.loader.require_started()  # scripts for vLLM poll this route to wait for it
    cards = [_card(one, name) for name, one in service.catalog.by_name().items()]
    await exchange.send_json({"object": "list", "data": cards})


async def get_model(service: Service, exchange: Exchange) -> None:
    name = exchange.scope["path_params"]["name"]
    if not name:
        await list_models(service, exchange)
        return
    found = service.catalog.find(name)
    service.catalog.loader.require_started()
    await exchange.send_json(_card(found, name))


def _card(service: Service, name: str) -> dict[str, object]:
    base, root = service.base, service.front.settings.model
    if base and (adapters := service.front.model.adapters):
        root = adapters.by_name[name].source
    return {
        "id": name,
        "object": "model",
        "created": service.catalog.created,
        "owned_by": "inspan",
        "root": root,
        "parent": base and base.model_name,
        "max_model_len": service.front.capacity.max_model_len,
    }


ROUTES = [
    Route("GET", "/v1/models", list_models),
    Route("GET", "/v1/models/{name:path}", get_model),
]
