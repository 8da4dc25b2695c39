"""The real ladder over machines that we lack, with scripted probes."""

from types import SimpleNamespace

from inspan.core.errors import Fault
from inspan.core.protocol.ranks import DeviceFacts, Rank, RouteAdvice
from inspan.core.settings import Settings
from inspan.diagnosis.probe_messages import TIMED_BYTES
from inspan.engine.ladder import choose_routes
from inspan.engine.ladder.verdict import Verdict

NVIDIA = DeviceFacts(
    ("H100 (sm_90)",) * 8, False, {"triton": "3.6", "collectives": "2.28.9 ()"}, {}
)
R9700 = DeviceFacts(
    ("R9700 (gfx1201)",) * 8, True, NVIDIA.versions | {"collectives": "2.27.7 ()"}, {}
)
CPU = DeviceFacts((), False, {}, {})
FAST, SLOW = (1, 2, 3, 4), (10, 20, 30, 40)
SIMPLE = "nccl with NCCL_PROTO=Simple"
NO_P2P = "nccl with NCCL_P2P_DISABLE=1"


class Rig:
    """`script` maps a rung's name to its timings, a cause or a function. Others hang.

    `broken` overrides it for a (group, name). `facts` are those of every rank, or a list.
    """

    def __init__(self):
        self.script, self.facts, self.machines = {}, NVIDIA, (0, 0)
        self.broken, self.stages, self.tried, self.trials = {}, 1, [], []

    def probe(self, group, route):
        self.tried.append(route.name)
        self.trials.append((group, route.name))
        outcome = self.broken.get((group, route.name), self.script.get(route.name))
        outcome = outcome() if callable(outcome) else outcome
        if isinstance(outcome, tuple):
            return Verdict(route, None, dict(zip(TIMED_BYTES, map(float, outcome), strict=True)))
        if outcome:
            return Verdict(route, Fault(outcome, "It refused.", "Mend it."))
        return Verdict.failed(route, "It hung.")

    def arguments(self, **flags):
        count = len(self.machines)
        facts = self.facts if isinstance(self.facts, list) else [self.facts] * count
        has_gpus = any(one.gpus for one in facts)
        ranks = [
            Rank(m, "host", f"192.0.2.{m}", "eth0", None if has_gpus and not its.gpus else r, 1)
            for r, (m, its) in enumerate(zip(self.machines, facts, strict=True))
        ]
        sizes = {
            "tensor_parallel_size": count // self.stages,
            "pipeline_parallel_size": self.stages,
        }
        return SimpleNamespace(ranks=tuple(ranks)), Settings(model="", **sizes, **flags), facts

    def choose_all(self, advice=None, **flags):
        self.tried, self.trials, self.lines = [], [], []
        arguments = self.arguments(**flags)
        routes, self.results = choose_routes(*arguments, self.lines.append, advice or RouteAdvice())
        return routes

    def choose(self, advice=None, **flags):
        (route,) = self.choose_all(advice, **flags).values()
        return route
