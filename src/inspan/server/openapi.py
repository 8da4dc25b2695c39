"""`/openapi.json`, from the routes and the types of their bodies."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from inspan.core.version import __version__
from inspan.server.access import OPEN_PATHS
from inspan.server.endpoint import Route
from inspan.server.options import ServerOptions

_PARAMETER = re.compile(r"{(\w+)(?::\w+)?}")
_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}
_TEXT = {"prompt": "Once upon a time", "max_tokens": 32}
_EXAMPLES = {  # or "Try it out" would offer a body with every field in it
    "/v1/chat/completions": _CHAT,
    "/v1/completions": _TEXT,
    "/v1/responses": {"input": "Hello", "max_output_tokens": 32},
    "/v1/messages": _CHAT,
    "/tokenize": {"prompt": "Hello"},
    "/inference/v1/generate": {"token_ids": [1, 2, 3], "sampling_params": {"max_tokens": 32}},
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
        path = _PARAMETER.sub(r"{\1}", route.path)
        operation = paths.setdefault(path, {})[route.method.lower()] = _operation(route, path)
        if route.body:
            example = {"example": _EXAMPLES[path]} if path in _EXAMPLES else {}
            body = {"schema": references[bodies.index(route.body)], **example}
            operation["requestBody"] = {"required": True, "content": {"application/json": body}}
        if options.api_keys and path not in OPEN_PATHS:
            operation["security"] = [{name: []} for name in _KEY_SCHEMES]
    keys = {"securitySchemes": _KEY_SCHEMES} if options.api_keys else {}
    root = options.root_path.strip("/")
    return {
        "openapi": "3.1.0",
        "info": {"title": "Inspan", "version": __version__},
        **({"servers": [{"url": f"/{root}"}]} if root else {}),
        "paths": paths,
        "components": {"schemas": schemas, **keys},
    }


def _operation(route: Route, path: str) -> dict[str, Any]:
    return {
        "operationId": "_".join([route.method.lower(), *re.findall(r"[a-z0-9]+", path)]),
        "summary": path,
        "description": inspect.getdoc(route.handler) or "",
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PARAMETER.findall(route.path)
        ],
        "responses": _RESPONSES,
    }
