"""Choosing how a replica's ranks are joined: by the fastest way that gives right answers."""

from contextlib import closing
from functools import partial

from inspan.core.errors import InspanError
from inspan.core.protocol.messages import RouteResult
from inspan.core.protocol.ranks import PLAINEST, DeviceFacts, LinkRoute, RouteAdvice
from inspan.core.settings import Settings
from inspan.diagnosis.probe_messages import DECODE_BYTES
from inspan.engine.ladder.link_tester import LinkTester
from inspan.engine.ladder.rungs import chains
from inspan.engine.ladder.verdict import Verdict, climb, fastest
from inspan.engine.ladder.verdict_cache import VerdictCache
from inspan.engine.launcher import Launcher, Notify

_ADDRESS_VARIABLES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "NCCL_COMM_ID")


def choose_route(
    launcher: Launcher,
    settings: Settings,
    facts: list[DeviceFacts],
    notify: Notify,
    advice: RouteAdvice,
) -> tuple[LinkRoute, list[RouteResult]]:
    """`facts` are those of processes that were started without any route's environment."""
    is_spread = len({rank.machine for rank in launcher.ranks}) > 1
    if not is_spread and (unused := [n for n in _ADDRESS_VARIABLES if n in facts[0].variables]):
        notify(f"Not using {' or '.join(unused)}: the ranks of one machine meet on loopback.")
    ladder = chains(settings, launcher.ranks, facts)
    cache = VerdictCache(settings, launcher.ranks, facts)
    for rung in advice.retest:
        cache.forget(rung)
    fresh: list[Verdict] = []

    def judge(route: LinkRoute, avoid: tuple[LinkRoute, ...], trusts_memory: bool) -> Verdict:
        if route in avoid:
            return Verdict.failed(route, "It broke down while serving.")
        known = next((verdict for verdict in fresh if verdict.route == route), None)
        if known := known or cache.recall(route, only_freezes=not trusts_memory):
            return known
        if not fresh:
            notify(f"Testing the links between the {len(facts)} ranks.")
        fresh.append(verdict := tester.try_and_keep(route, facts, cache))
        if verdict.fault and advice != RouteAdvice():  # what broke the route may soon be mended
            cache.forget(route)
        return verdict

    # No start is refused on hearsay: failing all else, what was remembered or avoided is tried.
    attempts = [(ladder, advice.avoid, True), (ladder, advice.avoid, False), (ladder, (), False)]
    if advice.wants_plainest:
        attempts.insert(0, ([[PLAINEST]], (), False))
    with closing(LinkTester(launcher, settings)) as tester:
        for rungs, avoid, trusts_memory in attempts:
            judged = partial(judge, avoid=avoid, trusts_memory=trusts_memory)
            verdicts = [verdict for chain in rungs for verdict in climb(chain, judged)]
            if passed := [verdict for verdict in verdicts if not verdict.fault]:
                break
        else:
            raise _no_route(settings, verdicts)
    for verdict in verdicts:
        if verdict.fault:
            again = "" if verdict.route in avoid else " Then `inspan links` tests it again."
            notify(f"Not using {_rejection(verdict)}{again}")
    route = fastest(passed)
    if route.environment or passed != verdicts or advice != RouteAdvice():
        notify(f"Using {' and '.join(rung.name for rung in route.rungs)}.")
    return route, [
        RouteResult(v.route.name, v.route in route.rungs, v.seconds.get(DECODE_BYTES), v.fault)
        for v in verdicts
    ]


def _rejection(verdict: Verdict) -> str:
    assert verdict.fault
    seen = " ".join(verdict.fault.seen.split())
    return f"{verdict.route.name}: [{verdict.fault.cause}] {seen} Fix: {verdict.fault.fix}"


def _no_route(settings: Settings, verdicts: list[Verdict]) -> InspanError:
    first = verdicts[0].fault
    assert first
    if settings.transport == "auto":
        summary, fix = "No transport can join the ranks.", "Mend any one of these."
    else:
        summary = f"--transport {settings.transport} does not work here."
        fix = "Mend that, or leave --transport out to use whichever works."
    return InspanError(first.cause, "\n  ".join([summary, *map(_rejection, verdicts)]), fix)
