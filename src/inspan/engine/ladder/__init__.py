"""Choosing how each group of a replica is joined: by the fastest way that gives right answers."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial

from inspan.core.errors import Fault, InspanError
from inspan.core.protocol.messages import RouteResult
from inspan.core.protocol.ranks import (
    PLAINEST,
    DeviceFacts,
    Group,
    LinkRoute,
    RouteAdvice,
    Routes,
    describe_groups,
    describe_routes,
    environments_of,
)
from inspan.core.settings import Settings
from inspan.diagnosis.probe_messages import DECODE_BYTES
from inspan.engine.ladder.link_tester import LinkTester
from inspan.engine.ladder.rungs import Members, chains, exemption, members_of
from inspan.engine.ladder.verdict import Verdict, climb, fastest
from inspan.engine.ladder.verdict_cache import VerdictCache
from inspan.engine.launcher import Launcher, Notify

_ADDRESS_VARIABLES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "NCCL_COMM_ID")
_BROKE_DOWN = "It broke down while serving."


def choose_routes(
    launcher: Launcher,
    settings: Settings,
    facts: list[DeviceFacts],
    notify: Notify,
    advice: RouteAdvice,
) -> tuple[Routes, list[RouteResult]]:
    """`facts` are those of processes that were started without any route's environment."""
    is_spread = len({rank.machine for rank in launcher.ranks}) > 1
    if not is_spread and (unused := [n for n in _ADDRESS_VARIABLES if n in facts[0].variables]):
        notify(f"Not using {' or '.join(unused)}: the ranks of one machine meet on loopback.")
    groups = members_of(settings, launcher.ranks, facts)
    with closing(LinkTester(launcher, settings)) as tester:
        announce = partial(notify, f"Testing the links between the {len(facts)} ranks.")
        routes, verdicts = _settle(groups, settings, _Climber(tester, settings, advice, announce))
    exempt: defaultdict[str, list[Group]] = defaultdict(list)
    for members in groups:
        if reason := exemption(settings, members, routes):
            exempt[reason].append(members.group)
    for reason, those in exempt.items():
        notify(
            f"Not using --transport {settings.transport} for {describe_groups(those)}: {reason}."
        )
    results = _results(routes, verdicts)
    _tell(routes, results, advice, notify)
    return routes, results


class _Climber:
    """Tests a rung only if neither the disk nor a group that is alike has its verdict."""

    def __init__(
        self,
        tester: LinkTester,
        settings: Settings,
        advice: RouteAdvice,
        announce: Callable[[], None],
    ) -> None:
        self._tester, self._settings, self._advice = tester, settings, advice
        self._announce = announce
        self._fresh: dict[tuple[str, Group], Verdict] = {}

    def verdicts(self, members: Members, ladder: list[list[LinkRoute]]) -> list[Verdict]:
        cache = VerdictCache(self._settings, members)
        for group, rung in self._advice.retest:
            if group == members.group:
                cache.forget(rung)
        # No start is refused on hearsay: failing all else, what was remembered or avoided is tried.
        attempts = [(ladder, True, True), (ladder, True, False), (ladder, False, False)]
        if members.group in self._advice.plainest:
            attempts.insert(0, ([[PLAINEST]], False, False))
        for rungs, avoids, trusts_memory in attempts:
            judge = partial(self._judge, members, cache, avoids, trusts_memory)
            verdicts = [verdict for chain in rungs for verdict in climb(chain, judge)]
            if not all(verdict.fault for verdict in verdicts):
                break
        return verdicts

    def _judge(
        self,
        members: Members,
        cache: VerdictCache,
        avoids: bool,
        trusts_memory: bool,
        rung: LinkRoute,
    ) -> Verdict:
        if avoids and (members.group, rung) in self._advice.avoid:
            return Verdict.failed(rung, _BROKE_DOWN)
        # A group whose rung broke is not like the others until it has shown that.
        key = cache.key(rung), members.group if (members.group, rung) in self._advice.retest else ()
        if known := self._fresh.get(key) or cache.recall(rung, only_freezes=not trusts_memory):
            return known
        if not self._fresh:
            self._announce()
        verdict = self._fresh[key] = self._tester.try_and_keep(members, rung, cache)
        if verdict.fault and self._advice != RouteAdvice():  # what broke it may soon be mended
            cache.forget(rung)
        return verdict


def _settle(
    groups: list[Members], settings: Settings, climber: _Climber
) -> tuple[Routes, dict[Group, list[Verdict]]]:
    """In turn. A group that has no route with the others' variables gets to choose first."""
    order, first = groups, list[Group]()
    routes: Routes = {}
    verdicts: dict[Group, list[Verdict]] = {}
    while len(routes) < len(groups):
        members = order[len(routes)]
        group, ladder = members.group, chains(settings, members, routes)
        verdicts[group] = climber.verdicts(members, ladder)
        if passed := [verdict for verdict in verdicts[group] if not verdict.fault]:
            routes[group] = fastest(passed)
        elif group in first or ladder == chains(settings, members, {}):
            raise _no_route(settings, verdicts[group], group if groups[1:] else None)
        else:
            first.append(group)
            order, routes = [members, *(one for one in order if one is not members)], {}
    return {members.group: routes[members.group] for members in groups}, verdicts


def _results(routes: Routes, verdicts: dict[Group, list[Verdict]]) -> list[RouteResult]:
    """Groups that fared alike share one."""
    sharing: defaultdict[tuple[str, bool, float | None, Fault | None], list[Group]]
    sharing = defaultdict(list)
    for group, its in verdicts.items():
        for verdict in its:
            is_chosen = verdict.route in routes[group].rungs
            seconds = verdict.seconds.get(DECODE_BYTES)
            sharing[verdict.route.name, is_chosen, seconds, verdict.fault].append(group)
    return [RouteResult(*result, tuple(groups)) for result, groups in sharing.items()]


def _tell(routes: Routes, results: list[RouteResult], advice: RouteAdvice, notify: Notify) -> None:
    """Says nothing of a replica whose groups all took one route, with nothing in their way."""
    for result in results:
        if fault := result.fault:
            whom = (
                ""
                if len(result.groups) == len(routes)
                else f" for {describe_groups(result.groups)}"
            )
            again = "" if fault.seen == _BROKE_DOWN else " Then `inspan links` tests it again."
            notify(f"Not using {_rejection(result.name + whom, fault)}{again}")
    differ = len({route.full_name for route in routes.values()}) > 1
    is_eventful = environments_of(routes) or any(result.fault for result in results)
    if differ or is_eventful or advice != RouteAdvice():
        notify(f"Using {describe_routes({g: route.full_name for g, route in routes.items()})}.")


def _rejection(name: str, fault: Fault) -> str:
    return f"{name}: [{fault.cause}] {' '.join(fault.seen.split())} Fix: {fault.fix}"


def _no_route(settings: Settings, verdicts: list[Verdict], group: Group | None) -> InspanError:
    faults = {verdict.route.name: verdict.fault for verdict in verdicts if verdict.fault}
    if settings.transport == "auto":
        summary = f"No transport can join {describe_groups([group]) if group else 'the ranks'}."
        fix = "Mend any one of these."
    else:
        where = f"for {describe_groups([group])}" if group else "here"
        summary = f"--transport {settings.transport} does not work {where}."
        fix = "Mend that, or leave --transport out to use whichever works."
    lines = [summary, *(_rejection(name, fault) for name, fault in faults.items())]
    return InspanError(next(iter(faults.values())).cause, "\n  ".join(lines), fix)
