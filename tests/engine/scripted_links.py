"""The real ladder over machines that we lack, with scripted probes."""

from types import SimpleNamespace

from inspan.core.errors import Fault
from inspan.core.protocol.ranks import DeviceFacts, Rank, RouteAdvice
from inspan.core.settings import Settings
from inspan.diagnosis.probe_messages import TIMED_BYTES
from inspan.engine.ladder import choose_route
from inspan.engine.ladder.verdict import Verdict

NVIDIA = DeviceFacts(
    ("H100 (sm_90)",) * 2, False, {"triton": "3.6", "collectives": "2.28.9 ()"}, {}
)
R9700 = DeviceFacts(
    ("R9700 (gfx1201)",) * 2, True, NVIDIA.versions | {"collectives": "2.27.7 ()"}, {}
)
CPU = DeviceFacts((), False, {}, {})
FAST, SLOW = (1, 2, 3, 4), (10, 20, 30, 40)
SIMPLE = "nccl with NCCL_PROTO=Simple"
NO_P2P = "nccl with NCCL_P2P_DISABLE=1"


class Rig:
    """`script` maps a rung's name to its timings, a cause or a function. Others hang."""

    def __init__(self):
        self.script, self.facts, self.machines = {}, NVIDIA, (0, 0)

    def probe(self, route):
        self.tried.append(route.name)
        outcome = self.script.get(route.name)
        outcome = outcome() if callable(outcome) else outcome
        if isinstance(outcome, tuple):
            return Verdict(route, None, dict(zip(TIMED_BYTES, map(float, outcome), strict=True)))
        if outcome:
            return Verdict(route, Fault(outcome, "It refused.", "Mend it."))
        return Verdict.failed(route, "It hung.")

    def arguments(self, **flags):
        ranks = [Rank(m, "host", f"192.0.2.{m}", "eth0", r, 1) for r, m in enumerate(self.machines)]
        settings = Settings(model="", tensor_parallel_size=2, **flags)
        return SimpleNamespace(ranks=tuple(ranks)), settings, [self.facts] * 2

    def choose(self, advice=None, **flags):
        self.tried, self.lines = [], []
        arguments = self.arguments(**flags)
        route, self.results = choose_route(*arguments, self.lines.append, advice or RouteAdvice())
        return route
