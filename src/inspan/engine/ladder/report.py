"""Testing every transport afresh, where a start stops at the first that passes."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from inspan.core.protocol.ranks import (
    Group,
    LinkRoute,
    Rank,
    Routes,
    TransportName,
    describe_groups,
)
from inspan.core.settings import Settings
from inspan.diagnosis.probe_messages import DeviceTaken
from inspan.engine.ladder.link_tester import LinkTester
from inspan.engine.ladder.rungs import Members, chains, members_of, rungs_of
from inspan.engine.ladder.verdict import Verdict, climb, fastest
from inspan.engine.ladder.verdict_cache import VerdictCache, forget_failures
from inspan.engine.launcher import Launcher, LocalLauncher, Notify


class Finding(NamedTuple):
    verdict: Verdict
    groups: list[Group]  # which are alike
    is_stage: bool


class LinkReport(NamedTuple):
    ranks: tuple[Rank, ...]
    devices: list[DeviceTaken]
    tested: Sequence[Finding] = ()
    routes: Routes | None = None  # what a start would choose
    stages: int = 1


def local_gpu_count(settings: Settings) -> int:
    alone = replace(settings, tensor_parallel_size=1, pipeline_parallel_size=1)
    with closing(LinkTester(LocalLauncher(alone, 0), alone)) as tester:
        return len(tester.start({})[0].facts.gpus)


def try_every_transport(launcher: Launcher, settings: Settings, notify: Notify) -> LinkReport:
    ranks = launcher.ranks
    with closing(LinkTester(launcher, settings)) as tester:
        devices = tester.start({})
        if any(rank.fault for rank in devices):
            return LinkReport(ranks, devices)
        groups = members_of(settings, ranks, [rank.facts for rank in devices])
        if groups:
            forget_failures()
        tested: dict[str, Finding] = {}

        def judge(members: Members, rung: LinkRoute) -> Verdict:
            cache = VerdictCache(settings, members)
            if (key := cache.key(rung)) not in tested:
                whom = f" for {describe_groups([members.group])}" if groups[1:] else ""
                notify(f"Testing {rung.name}{whom}.")
                verdict = tester.try_and_keep(members, rung, cache)
                tested[key] = Finding(verdict, [], members.is_stage)
            if members.group not in tested[key].groups:
                tested[key].groups.append(members.group)
            return tested[key].verdict

        routes: Routes = {}
        for members in groups:
            transports: list[TransportName] = ["rdma", "tcp", "gloo"]
            for transport in transports if members.is_spread else ["shm", *transports]:
                for rung in rungs_of(transport, settings, members):
                    judge(members, rung)
            cache = VerdictCache(settings, members)
            for verdict in climb(rungs_of("nccl", settings, members), partial(judge, members)):
                key = cache.key(verdict.route)  # a cure may have given its failure another cause
                tested[key] = tested[key]._replace(verdict=verdict)
            ladder = chains(settings, members, routes)
            verdicts = [v for chain in ladder for v in climb(chain, partial(judge, members))]
            if passed := [verdict for verdict in verdicts if not verdict.fault]:
                routes[members.group] = fastest(passed)
    chosen = routes if len(routes) == len(groups) else None
    return LinkReport(ranks, devices, [*tested.values()], chosen, settings.pipeline_parallel_size)
