"""`/openapi.json`, from the routes and the types of their bodies."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from inspan import __version__
from inspan.server.access import OPEN_PATHS
from inspan.server.endpoint import Route
from inspan.server.options import ServerOptions

_PARAMETER = re.compile(r"{(\w+)(?::\w+)?}")
_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_RESPONSES = {
    "200": {"description": "The answer, or server-sent events if `stream` is true."},
    "default": {"description": "An error, in the shape of the route's protocol."},
}


def describe_api(routes: Sequence[Route], options: ServerOptions) -> dict[str, Any]:
    bodies = list(dict.fromkeys(route.body for route in routes if route.body))
    references, schemas = msgspec.json.schema_components(
        bodies, ref_template="#/components/schemas/{name}"
    )
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        operation = _operation(route)
        if route.body:
            content = {"application/json": {"schema": references[bodies.index(route.body)]}}
            operation["requestBody"] = {"required": True, "content": content}
        if options.api_keys and route.path not in OPEN_PATHS:
            operation["security"] = [{name: []} for name in _KEY_SCHEMES]
        paths.setdefault(_PARAMETER.sub(r"{\1}", route.path), {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Inspan", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": _KEY_SCHEMES if options.api_keys else {},
        },
    }


def _operation(route: Route) -> dict[str, Any]:
    words = re.findall(r"[a-z0-9]+", _PARAMETER.sub(r"\1", route.path))
    return {
        "operationId": "_".join([route.method.lower(), *words]),
        "description": inspect.getdoc(route.handler) or "",
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PARAMETER.findall(route.path)
        ],
        "responses": _RESPONSES,
    }
