"""Testing every transport afresh, where a start stops at the first that passes."""

from contextlib import closing
from dataclasses import dataclass, field

from msgspec.structs import replace

from inspan.core.seats import Route, Seat, TransportName
from inspan.core.settings import Settings
from inspan.engine.ladder.memory import Memory, forget_failures
from inspan.engine.ladder.prober import Prober
from inspan.engine.ladder.rungs import chains, rungs_of
from inspan.engine.ladder.verdict import Verdict, climb, fastest
from inspan.engine.launcher import Launcher, LocalLauncher, Notify
from inspan.transport.trials import Seated


@dataclass(frozen=True)
class Survey:
    seats: tuple[Seat, ...]
    seated: list[Seated]
    verdicts: list[Verdict] = field(default_factory=list)
    route: Route | None = None  # what a start would choose


def local_gpu_count(settings: Settings) -> int:
    alone = replace(settings, tensor_parallel_size=1)
    with closing(Prober(LocalLauncher(alone, 0), alone)) as prober:
        return len(prober.seat({})[0].facts.gpus)


def survey(launcher: Launcher, settings: Settings, notify: Notify) -> Survey:
    seats = launcher.seats
    with closing(Prober(launcher, settings)) as prober:
        seated = prober.seat({})
        if any(rank.fault for rank in seated):
            return Survey(seats, seated)
        if len(seats) == 1:
            return Survey(seats, seated, route=Route())
        facts = [rank.facts for rank in seated]
        ladder, memory = chains(settings, seats, facts), Memory(settings, seats, facts)
        forget_failures()

        def judge(route: Route) -> Verdict:
            notify(f"Testing {route.name}.")
            return prober.try_and_keep(route, facts, memory)

        transports: list[TransportName] = ["shm", "rdma", "tcp", "gloo"]
        if len({seat.machine for seat in seats}) > 1:
            transports.remove("shm")
        verdicts = [judge(r) for name in transports for r in rungs_of(name, settings, facts)]
        if facts[0].gpus:
            verdicts += climb(rungs_of("nccl", settings, facts), judge)
    passed = [verdict for verdict in verdicts if not verdict.fault]
    candidates = [[verdict for verdict in passed if verdict.route in chain] for chain in ladder]
    best = [chain[0] for chain in candidates if chain]
    return Survey(seats, seated, verdicts, fastest(best) if best else None)
