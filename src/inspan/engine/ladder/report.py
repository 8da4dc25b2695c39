"""Testing every transport afresh, where a start stops at the first that passes."""

from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from msgspec.structs import replace

from inspan.core.protocol.ranks import LinkRoute, Rank, TransportName
from inspan.core.settings import Settings
from inspan.diagnosis.probe_messages import DeviceTaken
from inspan.engine.ladder.link_tester import LinkTester
from inspan.engine.ladder.rungs import chains, has_library, rungs_of
from inspan.engine.ladder.verdict import Verdict, climb, fastest
from inspan.engine.ladder.verdict_cache import VerdictCache, forget_failures
from inspan.engine.launcher import Launcher, LocalLauncher, Notify


class LinkReport(NamedTuple):
    ranks: tuple[Rank, ...]
    devices: list[DeviceTaken]
    verdicts: Sequence[Verdict] = ()
    route: LinkRoute | None = None  # what a start would choose


def local_gpu_count(settings: Settings) -> int:
    alone = replace(settings, tensor_parallel_size=1)
    with closing(LinkTester(LocalLauncher(alone, 0), alone)) as tester:
        return len(tester.start({})[0].facts.gpus)


def try_every_transport(launcher: Launcher, settings: Settings, notify: Notify) -> LinkReport:
    ranks = launcher.ranks
    with closing(LinkTester(launcher, settings)) as tester:
        devices = tester.start({})
        if any(rank.fault for rank in devices):
            return LinkReport(ranks, devices)
        if len(ranks) == 1:
            return LinkReport(ranks, devices, route=LinkRoute())
        facts = [rank.facts for rank in devices]
        ladder, cache = chains(settings, ranks, facts), VerdictCache(settings, ranks, facts)
        forget_failures()

        def judge(route: LinkRoute) -> Verdict:
            notify(f"Testing {route.name}.")
            return tester.try_and_keep(route, facts, cache)

        transports: list[TransportName] = ["shm", "rdma", "tcp", "gloo"]
        if len({rank.machine for rank in ranks}) > 1:
            transports.remove("shm")
        verdicts = [judge(r) for name in transports for r in rungs_of(name, settings, facts)]
        if has_library(settings, facts):
            verdicts += climb(rungs_of("nccl", settings, facts), judge)
    passed = [verdict for verdict in verdicts if not verdict.fault]
    candidates = [[verdict for verdict in passed if verdict.route in chain] for chain in ladder]
    best = [chain[0] for chain in candidates if chain]
    return LinkReport(ranks, devices, verdicts, fastest(best) if best else None)
