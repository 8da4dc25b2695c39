"""Choosing how a replica's ranks are joined."""

from collections.abc import Sequence

from inspan.core.errors import Cause, InspanError
from inspan.core.seats import DeviceFacts, Route
from inspan.core.settings import Settings
from inspan.engine.launcher import Launcher, Notify


def choose_route(
    launcher: Launcher,
    settings: Settings,
    facts: list[DeviceFacts],
    notify: Notify,
    rejected: Sequence[Route] = (),
) -> Route:
    if len(launcher.seats) == 1:
        return Route()
    routes = [Route("shm"), Route("tcp"), Route("gloo")]
    if len({seat.machine for seat in launcher.seats}) > 1:
        del routes[0]
    for route in routes:
        if settings.transport in ("auto", route.transport) and route not in rejected:
            return route
    raise InspanError(Cause.PEER_UNREACHABLE, "No transport is left.", "Run `inspan links`.")


def remember_stall(
    launcher: Launcher, settings: Settings, facts: list[DeviceFacts], route: Route
) -> None:
    """Nothing is remembered yet."""
