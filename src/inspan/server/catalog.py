"""The server's models by name, and what they share."""

import time
from collections.abc import Sequence

from inspan.front.front import Front
from inspan.server.access import Access
from inspan.server.backlog import Backlog
from inspan.server.errors import HttpError, RefusalLog
from inspan.server.options import ServerOptions
from inspan.server.service import Service


class Catalog:
    """Each front comes with its options, which differ only in the names and in how it chats."""

    def __init__(
        self, fronts: Sequence[Front], options: Sequence[ServerOptions], is_on_loopback: bool
    ) -> None:
        self.options = options[0]
        self.access = Access(self.options, is_on_loopback)
        self.limits = fronts[0].settings.request_limits
        self.backlog = Backlog(fronts, self.limits, self.options.max_num_queued_reqs)
        self.refusals = RefusalLog()
        self.created = int(time.time())
        self.services = [Service(self, *pair) for pair in zip(fronts, options, strict=True)]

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
        service.front.require_ready()
        return service
