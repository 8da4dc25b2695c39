"""The routes that load and unload LoRA adapters."""

from typing import Annotated

import msgspec

from inspan.core.abandon import in_thread
from inspan.core.errors import Cause, InspanError, RequestError
from inspan.front.model.adapters import Adapters
from inspan.server.body import Body
from inspan.server.endpoint import Route
from inspan.server.errors import HttpError
from inspan.server.exchange import Exchange
from inspan.server.service import Service

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=1024)]


class LoadBody(Body, kw_only=True):
    """`model` is the base, on a server that has several."""

    lora_name: _Name
    lora_path: Annotated[str, msgspec.Meta(min_length=1, max_length=4096, pattern="^[^\0]*$")]
    load_inplace: bool = False
    model: str = ""


class UnloadBody(Body, kw_only=True):
    harmless = ("lora_int_id",)

    lora_name: _Name


async def load(service: Service, exchange: Exchange) -> None:
    """With `load_inplace` it may replace one. Open requests keep the weights that they had."""
    _require_permission(service)
    body, base = await exchange.parse(LoadBody), service.base or service
    adapters, name = _adapters_of(base), body.lora_name

    def require_free_name() -> None:
        if name in base.adapted and not body.load_inplace:
            message = f"The adapter `{name}` is loaded already. Set `load_inplace` to replace it."
            raise RequestError(message, "lora_name")
        if name not in base.adapted and name in service.catalog.by_name():
            raise RequestError(f"`{name}` is the name of another model.", "lora_name")

    require_free_name()
    try:
        loaded = await in_thread(lambda: adapters.read(body.lora_path))
    except InspanError as error:
        status = 404 if error.cause == Cause.MODEL_NOT_FOUND else 400
        raise HttpError(status, str(error), param="lora_path", code=error.cause) from None
    require_free_name()  # another call may have taken it meanwhile
    adapters.by_name[name] = loaded
    base.add_adapter(name)
    await _confirm(exchange, name, "added")


async def unload(service: Service, exchange: Exchange) -> None:
    """Requests that are open run to their end."""
    _require_permission(service)
    name = (await exchange.parse(UnloadBody)).lora_name
    base = next((one for one in service.catalog.services if name in one.adapted), None)
    if base is None:
        raise HttpError(404, f"No adapter is called `{name}`.", param="lora_name")
    base.front.require_ready()
    del _adapters_of(base).by_name[name], base.adapted[name]
    await _confirm(exchange, name, "removed")


async def _confirm(exchange: Exchange, name: str, what: str) -> None:
    """Scripts look for vLLM's words."""
    text = f"Success: LoRA adapter '{name}' {what} successfully."
    await exchange.send_bytes(text.encode(), b"text/plain; charset=utf-8")


def _require_permission(service: Service) -> None:
    if not service.catalog.options.updates_adapters:
        message = "Adapters are fixed. Start the server with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
        raise HttpError(404, message)


def _adapters_of(service: Service) -> Adapters:
    if adapters := service.front.model.adapters:
        return adapters
    raise RequestError(f"`{service.model_name}` has no room for adapters. Pass --enable-lora.")


ROUTES = [
    Route("POST", "/v1/load_lora_adapter", load, LoadBody),
    Route("POST", "/v1/unload_lora_adapter", unload, UnloadBody),
]
