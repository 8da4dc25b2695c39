"""The table of routes, as an ASGI application."""

from fastapi import FastAPI, Request, Response
from starlette import routing
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from inspan.front.front import Front
from inspan.server import scaling, status
from inspan.server.endpoint import Endpoint, ErrorSender, Route
from inspan.server.errors import HttpError
from inspan.server.openai import chat, completions, models
from inspan.server.openai import errors as openai_errors
from inspan.server.options import ServerOptions
from inspan.server.service import Service

# Each protocol's routes, with its way of reporting an error.
_PROTOCOLS: list[tuple[list[Route], ErrorSender]] = [
    ([*chat.ROUTES, *completions.ROUTES, *models.ROUTES], openai_errors.send_error),
    ([*status.ROUTES, *scaling.ROUTES], openai_errors.send_error),
]


def create_app(front: Front, options: ServerOptions) -> FastAPI:
    service = Service(front, options)
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _no_such_route})
    app.router.routes.extend(
        routing.Route(path, Endpoint(service, handler, send_error), methods=[method])
        for routes, send_error in _PROTOCOLS
        for method, path, handler, *_ in routes
    )
    return app


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    message = f"There is no route {request.method} {request.scope['path'][:200]}."
    if error.headers and "Allow" in error.headers:
        message += f" Use {error.headers['Allow']}."
    body = openai_errors.error_body(HttpError(error.status_code, message))
    return JSONResponse(body, error.status_code, error.headers)
