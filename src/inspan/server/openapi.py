"""`/openapi.json`, from the routes and the types of their bodies, and `/redoc`, which draws it."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import msgspec
from fastapi.openapi.docs import get_redoc_html
from starlette.requests import Request
from starlette.responses import Response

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
_TEXTS = {"input": ["Paris is in France.", "Bread is made of flour."]}
_PAIRS = {"text_1": "Where is Paris?", "text_2": _TEXTS["input"]}
_SEARCH = {"query": "Where is Paris?", "documents": _TEXTS["input"]}
_EXAMPLES = {  # or "Try it out" would offer a body with every field in it
    "/v1/chat/completions": _CHAT,
    "/v1/chat/completions/batch": {**_CHAT, "messages": [_CHAT["messages"]] * 2},
    "/v1/chat/completions/render": _CHAT,
    "/v1/completions": _TEXT,
    "/v1/completions/render": _TEXT,
    "/v1/responses": {"input": "Hello", "max_output_tokens": 32},
    "/v1/responses/input_tokens": {"input": "Hello"},
    "/v1/messages": _CHAT,
    **dict.fromkeys(["/v1/embeddings", "/classify"], _TEXTS),
    **dict.fromkeys(["/score", "/v1/score"], _PAIRS),
    **dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], _SEARCH),
    "/v1/messages/count_tokens": {"messages": _CHAT["messages"]},
    "/invocations": _TEXT,
    "/v1/load_lora_adapter": {"lora_name": "sql", "lora_path": "/adapters/sql"},
    "/v1/unload_lora_adapter": {"lora_name": "sql"},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [1, 2, 3]},
    "/inference/v1/generate": {"token_ids": [1, 2, 3], "sampling_params": {"max_tokens": 32}},
}
_GROUPS = {  # by how a path starts, where the first that fits counts
    "Anthropic": ("/v1/messages",),
    "Retrieval": ("/classify", "/score", "/rerank", "/v1/score", "/v1/rerank", "/v2/rerank"),
    "OpenAI": ("/v1/",),
    "Tokens": ("/tokenize", "/detokenize", "/inference/"),
    "SageMaker": ("/invocations", "/ping"),
    "Operations": ("/",),
}
_STATIC = "/static-offline-docs"  # where fastapi-offline serves its files
_RESPONSES = {
    "200": {"description": "The answer, or server-sent events if `stream` is true."},
    "default": {"description": "An error, in the shape of the route's protocol."},
}


def describe_api(routes: Sequence[Route], options: ServerOptions, replicas: int) -> dict[str, Any]:
    """The example of a scaling asks for the `replicas` that there are, so to try it is harmless."""
    examples = {**_EXAMPLES, "/scale_elastic_ep": {"new_data_parallel_size": replicas}}
    routes = [one for one in routes if options.updates_adapters or "_lora_" not in one.path]
    bodies = list(dict.fromkeys(route.body for route in routes if route.body))
    references, schemas = msgspec.json.schema_components(
        bodies, ref_template="#/components/schemas/{name}"
    )
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        path = _PARAMETER.sub(r"{\1}", route.path)
        operation = paths.setdefault(path, {})[route.method.lower()] = _operation(route, path)
        if route.body:
            example = {"example": examples[path]} if path in examples else {}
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
        "tags": [{"name": name} for name in dict.fromkeys(["OpenAI", *_GROUPS])],
        "paths": paths,
        "components": {"schemas": schemas, **keys},
    }


async def redoc(request: Request) -> Response:
    root = request.scope.get("root_path", "")
    page = get_redoc_html(
        openapi_url=f"{root}/openapi.json",
        title="Inspan",
        redoc_js_url=f"{root}{_STATIC}/redoc.standalone.js",
        redoc_favicon_url=f"{root}/page/logo.svg",
        with_google_fonts=False,
    )
    page.headers["content-security-policy"] = "img-src 'self' data:"  # its logo is on a CDN
    return page


def _operation(route: Route, path: str) -> dict[str, Any]:
    return {
        "operationId": "_".join([route.method.lower(), *re.findall(r"[a-z0-9]+", path)]),
        "tags": [next(name for name, starts in _GROUPS.items() if path.startswith(starts))],
        "summary": path,
        "description": inspect.getdoc(route.handler) or "",
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PARAMETER.findall(route.path)
        ],
        "responses": _RESPONSES,
    }
