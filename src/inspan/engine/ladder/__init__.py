"""Choosing how a replica's ranks are joined: by the fastest way that gives right answers."""

from collections.abc import Callable, Sequence
from contextlib import closing

from inspan.core.errors import InspanError
from inspan.core.messages import RouteResult
from inspan.core.seats import DeviceFacts, Route
from inspan.core.settings import Settings
from inspan.engine.ladder.climb import climb, fastest, probe, rungs_in
from inspan.engine.ladder.memory import FROZE, Memory
from inspan.engine.ladder.prober import Prober
from inspan.engine.ladder.rungs import chains, name_of
from inspan.engine.ladder.verdict import Verdict
from inspan.engine.launcher import Launcher, Notify
from inspan.transport.trials import DECODE_BYTES

_ADDRESS_VARIABLES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "NCCL_COMM_ID")
_STALLED = "It stalled while serving."


def choose_route(
    launcher: Launcher,
    settings: Settings,
    facts: list[DeviceFacts],
    notify: Notify,
    rejected: Sequence[Route] = (),
    report: Callable[[list[RouteResult]], None] = lambda _: None,
) -> Route:
    """`facts` are those of processes that were started without any route's environment."""
    if len(launcher.seats) == 1:
        return Route()
    is_spread = len({seat.machine for seat in launcher.seats}) > 1
    if not is_spread and (unused := [n for n in _ADDRESS_VARIABLES if n in facts[0].variables]):
        notify(f"Not using {' or '.join(unused)}: the ranks of one machine meet on loopback.")
    stalled = [rung for route in rejected for rung in rungs_in(route)]
    if stalled and settings.transport != "auto":
        raise _no_route(settings, [Verdict.failed(stalled[0], _STALLED)])
    ladder = chains(settings, launcher.seats, facts)
    memory = Memory(settings, launcher.seats, facts)
    fresh: list[Verdict] = []
    trusts_memory = True

    def judge(route: Route) -> Verdict:
        if route in stalled:
            return Verdict.failed(route, _STALLED)
        known = next((verdict for verdict in fresh if verdict.route == route), None)
        if known is None and (remembered := memory.recall(route)):
            known = remembered if trusts_memory or remembered.fault == FROZE else None
        if known is None:
            if not fresh:
                notify(f"Testing the links between the {len(facts)} ranks.")
            fresh.append(known := probe(route, facts, prober, memory))
        return known

    with closing(Prober(launcher, settings)) as prober:
        verdicts = [verdict for chain in ladder for verdict in climb(chain, judge)]
        if all(verdict.fault for verdict in verdicts):  # no start is refused on hearsay
            trusts_memory = False
            verdicts = [verdict for chain in ladder for verdict in climb(chain, judge)]
    if all(verdict.fault for verdict in verdicts):
        raise _no_route(settings, verdicts)
    for verdict in verdicts:
        if verdict.fault:
            notify(f"Not using {_rejection(verdict)} Then `inspan links` tests it again.")
    route = fastest([verdict for verdict in verdicts if not verdict.fault])
    if route.environment or any(verdict.fault for verdict in verdicts):
        notify(f"Using {' and '.join(map(name_of, rungs_in(route)))}.")
    report([_result(verdict, route) for verdict in verdicts])
    return route


def remember_stall(
    launcher: Launcher, settings: Settings, facts: list[DeviceFacts], route: Route
) -> None:
    """Of a route with two transports, either may have stalled, so neither is used again."""
    memory = Memory(settings, launcher.seats, facts)
    for rung in rungs_in(route):
        memory.keep(Verdict.failed(rung, _STALLED))


def _result(verdict: Verdict, chosen: Route) -> RouteResult:
    is_chosen, seconds = verdict.route in rungs_in(chosen), verdict.seconds.get(DECODE_BYTES)
    return RouteResult(name_of(verdict.route), is_chosen, seconds, verdict.fault)


def _rejection(verdict: Verdict) -> str:
    assert verdict.fault
    seen = " ".join(verdict.fault.seen.split())
    return f"{name_of(verdict.route)}: [{verdict.fault.cause}] {seen} Fix: {verdict.fault.fix}"


def _no_route(settings: Settings, verdicts: list[Verdict]) -> InspanError:
    first = verdicts[0].fault
    assert first
    if settings.transport == "auto":
        summary, fix = "No transport can join the ranks.", "Mend any one of these."
    else:
        summary = f"--transport {settings.transport} does not work here."
        fix = "Mend that, or leave --transport out to use whichever works."
    return InspanError(first.cause, "\n  ".join([summary, *map(_rejection, verdicts)]), fix)
