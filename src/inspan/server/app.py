"""The table of routes, as an ASGI application."""

import functools
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette import routing
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from inspan.server import (
    adapters,
    inference,
    invocations,
    metrics,
    page,
    scaling,
    sleeping,
    status,
    tokenizing,
)
from inspan.server.access import LOOPBACK_ORIGIN
from inspan.server.anthropic import errors as anthropic_errors
from inspan.server.anthropic import messages
from inspan.server.catalog import Catalog
from inspan.server.endpoint import Endpoint, ErrorSender, Route
from inspan.server.errors import HttpError
from inspan.server.middleware import with_request_ids, with_request_log, with_root_path
from inspan.server.openai import chat, completions, models
from inspan.server.openai import errors as openai_errors
from inspan.server.openai.responses import routes as responses
from inspan.server.openapi import describe_api, redoc
from inspan.server.page import chat_routes
from inspan.server.pooling import embeddings, scoring

# Each protocol's routes, with its way of reporting an error.
_PROTOCOLS: list[tuple[list[Route], ErrorSender]] = [
    ([*chat.ROUTES, *completions.ROUTES, *models.ROUTES], openai_errors.send_error),
    ([*status.ROUTES, *metrics.ROUTES], openai_errors.send_error),
    ([*scaling.ROUTES, *sleeping.ROUTES], openai_errors.send_error),
    ([*tokenizing.ROUTES, *inference.ROUTES, *invocations.ROUTES], openai_errors.send_error),
    ([*responses.ROUTES, *adapters.ROUTES], openai_errors.send_error),
    ([*embeddings.ROUTES, *scoring.ROUTES], openai_errors.send_error),
    (messages.ROUTES, anthropic_errors.send_error),
]


def create_app(catalog: Catalog) -> ASGIApp:
    options, api = catalog.options, _with_pages(catalog)
    api.router.routes[:0] = [
        routing.Route(route.path, Endpoint(catalog, route, send_error), methods=[route.method])
        for routes, send_error in [*_PROTOCOLS, (chat_routes.ROUTES, openai_errors.send_error)]
        for route in routes
    ]
    api.router.routes += page.routes(options.root_path)
    app: ASGIApp = CORSMiddleware(
        api,
        allow_origins=catalog.access.readers,
        allow_origin_regex=LOOPBACK_ORIGIN,
        allow_methods=[method.upper() for method in options.allowed_methods],
        allow_headers=options.allowed_headers,
        allow_credentials=options.allow_credentials,
    )
    app = _with_site_check(app, catalog)
    if root := options.root_path.strip("/"):
        app = with_root_path(app, f"/{root}")
    if options.enable_request_id_headers:
        app = with_request_ids(app)
    return with_request_log(app) if options.enable_log_requests else app


def _with_pages(catalog: Catalog) -> FastAPI:
    """/docs and /redoc, whose scripts come from this server and not from the internet."""
    options, front = catalog.options, catalog.services[0].front
    common: dict[str, Any] = {
        "title": "Inspan",
        "exception_handlers": {HTTPException: functools.partial(_no_such_route, catalog)},
    }
    if options.disable_fastapi_docs:
        return FastAPI(openapi_url=None, **common)
    api: FastAPI = FastAPIOffline(
        swagger_ui_parameters={"validatorUrl": None}, redoc_url=None, **common
    )
    api.add_route("/redoc", redoc)
    routes = [route for routes, _ in _PROTOCOLS for route in routes]
    describe = functools.cache(functools.partial(describe_api, routes, options))
    api.openapi = lambda: describe(front.settings.data_parallel_size)  # type: ignore[method-assign]
    return api


async def _no_such_route(catalog: Catalog, request: Request, error: HTTPException) -> Response:
    message = f"There is no route {request.method} {request.scope['path'][:200]}."
    if error.headers and "Allow" in error.headers:
        message += f" Use {error.headers['Allow']}."
    return _refusal(catalog, request.scope, HttpError(error.status_code, message), error.headers)


def _with_site_check(app: ASGIApp, catalog: Catalog) -> ASGIApp:
    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            catalog.access.check_site(scope)
        except HttpError as error:
            await _refusal(catalog, scope, error)(scope, receive, send)
        else:
            await app(scope, receive, send)

    return wrapped


def _refusal(
    catalog: Catalog, scope: Scope, error: HttpError, headers: Mapping[str, str] | None = None
) -> Response:
    catalog.refusals.note(scope["path"], error)
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    shape = anthropic_errors if path.startswith("/v1/messages") else openai_errors
    return JSONResponse(shape.error_body(error), error.status, headers)
