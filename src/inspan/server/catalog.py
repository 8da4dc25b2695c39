"""The server's models by name, and what they share."""

import time
from collections.abc import Sequence

from starlette.datastructures import QueryParams
from starlette.types import Scope

from inspan.front.residency.loader import Loader
from inspan.server.access import Access
from inspan.server.backlog import Backlog
from inspan.server.errors import HttpError, RefusalLog
from inspan.server.options import ServerOptions
from inspan.server.service import Service


class Catalog:
    """`options` has each model's, which differ only in its names and in how it chats."""

    def __init__(
        self, loader: Loader, options: Sequence[ServerOptions], is_on_loopback: bool
    ) -> None:
        fronts = [resident.front for resident in loader.residents]
        self.loader = loader
        self.options = options[0]
        self.access = Access(self.options, is_on_loopback)
        self.limits = fronts[0].settings.request_limits
        self.backlog = Backlog(fronts, self.limits, self.options.max_num_queued_reqs)
        self.refusals = RefusalLog()
        self.created = int(time.time())
        self.services = [Service(self, *p) for p in zip(loader.residents, options, strict=True)]

    def by_name(self) -> dict[str, Service]:
        return {name: one for service in self.services for name, one in service.by_name().items()}

    def find(self, name: str) -> Service:
        """No name means the first model. One that is unknown goes to that which is called `*`."""
        if not name:
            return self.services[0]
        known = self.by_name()
        catch_all = next((one for one in self.services if one.options.takes_any_name), None)
        if service := known.get(name, catch_all):
            return service
        served = ", ".join(f"`{other}`" for other in known)
        message = f"The model `{name[:200]}` does not exist. This server has {served}."
        raise HttpError(404, message, param="model", code="model_not_found")

    def find_ready(self, name: str) -> Service:
        """Raises unless that model takes requests now."""
        service = self.find(name)
        self.loader.require_started()
        service.resident.require_ready()
        return service

    def meant_by(self, scope: Scope) -> list[Service]:
        """For a route that has no `model` in its body: the one in its query, or else all."""
        name = QueryParams(scope["query_string"]).get("model")
        return [self.find(name)] if name else self.services
