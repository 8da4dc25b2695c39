"""The recovery policy on a fake clock: the real replica, dispatcher and ladder, and no process."""

import contextlib
import random
from collections import deque
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from inspan.core.errors import Fault
from inspan.core.protocol.messages import Incident, Occupancy, Ready, Report, Start, Submit
from inspan.core.protocol.ranks import LinkRoute, RouteAdvice
from inspan.core.protocol.request import Output
from inspan.core.settings import Settings
from inspan.engine.ladder import verdict_cache
from inspan.engine.ladder.link_tester import LinkTester
from inspan.engine.ladder.rungs import chains, members_of
from inspan.front.replicas import replica
from inspan.front.replicas.dispatch import Dispatcher
from inspan.front.replicas.recovery import History, decide
from tests.capacities import make_capacity
from tests.engine.scripted_links import FAST, NVIDIA, R9700, SLOW, Rig
from tests.front.replicas.support import LENGTH, add

CAPACITY = make_capacity(64, 8, 8192, 16, 100)
MI300 = replace(R9700, gpus=("MI300X (gfx942)",) * 2)


def incident(cause, during="serving", **facts):
    return Incident(cause=cause, seen="It broke.", fix="", during=during, **facts)


def joined_by(transport):
    return {"routes": {(0, 1): LinkRoute(transport)}, "involved": ((0, 1),)}


# What a request may do to the workers, which its prompt's first token says.
SOUND, KILLS, HANGS, EXHAUSTS = range(4)
HARMS = {
    KILLS: {"cause": "worker-died"},
    HANGS: {"cause": "collective-library-bug", "is_link": True},
    EXHAUSTS: {"cause": "gpu-out-of-memory"},
}


class World:
    """Plays the engine. Every rung passes its test, but some then break in the real workers."""

    is_open, pid = True, 0

    def __init__(self, monkeypatch, facts=NVIDIA, machines=(0, 0), stages=1, **flags):
        self.rig, self.flags = Rig(), flags
        self.rig.facts, self.rig.machines, self.rig.stages = facts, machines, stages
        launcher, settings, each = self.rig.arguments(keeper=False, **flags)
        self.rungs = [
            (members.group, rung)
            for members in members_of(settings, launcher.ranks, each)
            for chain in chains(settings, members, {})
            for rung in chain
        ]
        self.rig.script = {r.name: SLOW if r.transport == "nccl" else FAST for _, r in self.rungs}
        self.broken = {}  # the phase in which a rung breaks, by its group and name
        self.kills_all = False
        self.now, self.start, self.routes, self.running = 1e6, None, None, None
        self.recoveries, self.faults, self.generations = [], [], []
        self.said, self.dispatcher, disk = deque(), Dispatcher(), {}
        monkeypatch.setattr(LinkTester, "try_rung", self.rig.probe)
        monkeypatch.setattr(verdict_cache, "_read", disk.get)
        monkeypatch.setattr(verdict_cache, "_write", disk.__setitem__)
        monkeypatch.setattr(
            verdict_cache.VerdictCache, "forget", lambda m, r: disk.pop(m._path(r), None)
        )
        monkeypatch.setattr(
            verdict_cache.VerdictCache, "risking", lambda *_: contextlib.nullcontext()
        )
        clock = SimpleNamespace(monotonic=lambda: self.now, time_ns=lambda: int(self.now * 1e9))
        monkeypatch.setattr(replica, "time", clock)
        monkeypatch.setattr(replica, "EngineLink", self.connect)
        self.replica = replica.Replica(0, settings, self.on_event, self.dispatcher.strikes_on)

    def connect(self, say, stall_timeout):
        self.say = say
        return self

    def hang_up(self):
        self.start = self.running = None

    def send(self, order):
        if isinstance(order, Start):
            self.start = order
        elif isinstance(order, Submit) and self.running is not None:
            self.running |= {r.id: (r, len(r.output)) for r in order.requests}

    def on_event(self, _, event):
        match event:
            case Ready():
                self.dispatcher.open_lane(self.replica, event.capacity)
            case Report():
                self.dispatcher.deliver(self.replica, event)
            case replica.Recovery():
                self.recoveries.append(event)
                self.dispatcher.close_lane(self.replica, event)
            case Fault():
                self.faults.append(event.seen)

    def ask(self, harm=SOUND, at=0):
        self.generations.append(add(self.dispatcher, [harm, at]))
        return self.generations[-1]

    def breaks(self, during):
        """The first group that does, if any."""
        rungs = [(group, rung.name) for group, route in self.routes.items() for rung in route.rungs]
        return tuple(group for group, name in rungs if self.broken.get((group, name)) == during)[:1]

    def break_down(self, involved=(), **facts):
        first = next(iter(self.routes))  # where a request's harm shows
        facts |= {"routes": self.routes, "involved": involved or (first,)}
        computing, self.running = list(self.running or ()), None
        self.now += 30
        self.say(incident(**facts, computing=computing))

    def step(self):
        if start := self.start:
            self.start, self.routes = None, self.rig.choose_all(start.advice, **self.flags)
            if involved := self.breaks("connecting"):
                return self.break_down(involved, cause="worker-died", during="connecting")
            self.running = {}
            return self.say(Ready(CAPACITY, [], start.life))
        if not self.running:
            return None
        harms = [r.prompt[0] for r, made in self.running.values() if r.prompt[1:] == [made]]
        involved = () if any(harms) else self.breaks("serving")
        harms += [HANGS] * len(involved) + [KILLS] * self.kills_all
        if harm := next(filter(None, harms), None):
            return self.break_down(involved, **HARMS[harm])
        stepped = [(r, made + 1) for r, made in self.running.values()]
        self.running = {r.id: (r, made) for r, made in stepped if made < r.max_tokens}
        outputs = [
            Output(r.id, [made - 1], finish_reason=None if r.id in self.running else "length")
            for r, made in stepped
        ]
        return self.say(Report(outputs, Occupancy(), stepped=True))

    def settle(self):
        for _ in range(2000):
            if not (self.start or self.running):
                return
            self.step()
        raise AssertionError("It restarts without end.")

    @property
    def route(self):
        return self.routes[0, 1]

    @property
    def remedies(self):
        return [recovery.decision.remedy for recovery in self.recoveries]


def test_with_one_sound_rung_only_harmful_requests_fail_and_the_server_lives():
    for seed in range(600):
        with pytest.MonkeyPatch.context() as monkeypatch:
            print("seed", seed)
            fuzz(monkeypatch, seed)


def fuzz(monkeypatch, seed):
    dice = random.Random(seed)
    layouts = [((0, 0), 1), ((0, 1), 1)] if seed < 500 else [((0, 0, 1, 1), 2), ((0, 0, 1), 3)]
    world = World(monkeypatch, dice.choice([NVIDIA, MI300]), *dice.choice(layouts))
    assert 7 <= len(world.rungs) <= 9 or seed >= 500
    for group, rung in world.rungs:
        world.rig.script[rung.name] = tuple(dice.uniform(1, 9) for _ in FAST)
        if rung != LinkRoute("tcp") and seed % 2 and dice.random() < 0.5:
            world.broken[group, rung.name] = dice.choice(["connecting", "serving"])
    fastest = world.rig.choose_all()
    harms = dice.choices([SOUND, KILLS, HANGS, EXHAUSTS], [6, 1, 2, 1], k=dice.randint(1, 10))
    for harm in harms:
        world.ask(harm, at=dice.choice([0, 1, 4]))
        for _ in range(dice.randrange(5)):
            world.step()
    world.settle()

    assert (world.faults, world.replica.state, len(world.dispatcher)) == ([], "ready", 0)
    for harm, generation in zip(harms, world.generations, strict=True):
        assert generation.has_failed == (harm != SOUND)
        tokens = generation.completions[0].tokens
        assert tokens == list(range(len(tokens) if harm else LENGTH))
    assert world.broken or world.routes == fastest
    assert (world.rig.choose_all(), world.rig.tried) == (fastest, [])  # as a new process would


@pytest.mark.parametrize("facts", [NVIDIA, MI300])
def test_a_request_that_hangs_a_kernel_costs_four_restarts_and_no_speed(monkeypatch, facts):
    world = World(monkeypatch, facts)
    generation = world.ask(HANGS)
    world.settle()
    assert "request-failed" in str(generation._error)
    assert world.remedies == [
        "Testing the transport again.",
        "Moving to the next transport.",
        "Moving to tcp.",
        "Going back to the fastest transport.",
    ]
    assert (world.replica.state, world.route) == ("ready", LinkRoute("shm", in_graph=True))


@pytest.mark.parametrize(("hours", "transport"), [(1, "shm"), (25, "in-graph shm")])
def test_a_route_is_left_only_if_it_breaks_twice_in_a_day(monkeypatch, hours, transport):
    world = World(monkeypatch)
    for _ in range(2):
        world.settle()
        assert world.route.name == "in-graph shm"
        world.break_down(cause="peer-unreachable", is_link=True)
        world.now += hours * 3600
    world.settle()
    assert world.route.name == transport


def test_a_group_that_keeps_breaking_goes_down_the_ladder_alone(monkeypatch):
    world = World(monkeypatch, machines=(0, 0, 1, 1), stages=2)
    world.settle()
    before = world.routes
    world.broken = {((2, 3), name): "serving" for name in ("in-graph shm", "shm")}
    generation = world.ask()
    world.settle()
    assert world.remedies == [
        "Testing the transport again for ranks (2, 3).",
        "Moving to the next transport for ranks (2, 3).",
        "Moving to tcp for ranks (2, 3).",
    ]
    assert world.routes == before | {(2, 3): LinkRoute("tcp")} and not generation.has_failed


def test_more_broken_groups_than_restarts_do_not_end_the_server(monkeypatch):
    world = World(monkeypatch, machines=(0,) * 8, stages=4)
    world.broken = {(g, rung.name): "connecting" for g, rung in world.rungs if rung.name != "tcp"}
    world.settle()
    assert world.replica.state == "ready" and world.remedies[-1].startswith("Moving to tcp")


def test_a_forced_transport_is_tested_again_but_never_left(monkeypatch):
    world = World(monkeypatch, transport="shm")
    world.broken = {((0, 1), "in-graph shm"): "connecting"}
    world.settle()
    assert (world.remedies, world.faults) == (["Testing the transport again."], ["It broke."])


def test_harmful_requests_never_use_up_the_restarts(monkeypatch):
    world = World(monkeypatch)
    generations = [world.ask(KILLS) for _ in range(20)]
    world.settle()
    assert world.replica.state == "ready" and all(one.has_failed for one in generations)


def test_workers_that_die_of_any_request_do(monkeypatch):
    world = World(monkeypatch)
    world.kills_all = True
    generations = [world.ask() for _ in range(20)]
    world.settle()
    assert world.faults == ["It broke. Giving up after 8 restarts in a row (--max-restarts)."]
    assert sum(one.has_failed for one in generations) == 1


@pytest.mark.parametrize(("gap", "gives_up"), [(599, True), (601, False)])
def test_ten_calm_minutes_start_the_count_again(gap, gives_up):
    history = History(Settings(model="m"), has_worked=True, restarts=8)
    assert decide(history, incident("worker-died"), {}, now=gap).gives_up == gives_up


@pytest.mark.parametrize(
    ("cause", "during", "has_worked", "outcome"),
    [
        ("worker-died", "importing", False, None),
        ("worker-died", "importing", True, {}),
        ("model-damaged", None, True, None),
        ("worker-stalled", "capturing", False, {"enforce_eager": True}),
        ("gpu-out-of-memory", "loading", False, None),
        ("gpu-out-of-memory", "warming up", False, {"max_num_batched_tokens": 1024}),
        (
            "gpu-out-of-memory",
            "serving",
            True,
            {"max_num_batched_tokens": 1024, "gpu_memory_utilization": 0.85},
        ),
    ],
)
def test_the_next_settings(cause, during, has_worked, outcome):
    history = History(Settings(model="m"), has_worked=has_worked)
    decision = decide(history, incident(cause, during), {}, now=0)
    assert decision.gives_up == (outcome is None)
    assert decision.history.settings == Settings(model="m", **outcome or {})
    assert decision.history.advice == RouteAdvice()


def test_a_crash_in_the_first_collective_gets_the_route_one_more_test():
    crash = incident("worker-died", "warming up", **joined_by("nccl"))
    first = decide(History(Settings(model="m")), crash, {}, now=0)
    assert first.history.advice.retest == (((0, 1), LinkRoute("nccl")),) and not first.gives_up
    assert decide(first.history, crash, {}, now=60).gives_up


@pytest.mark.parametrize(
    ("facts", "restarts", "inherits"),
    [
        ({"is_contained": True}, 5, "cache"),
        ({}, 0, "weights"),
        ({}, 2, "nothing"),
        ({"is_link": True, **joined_by("shm")}, 0, "nothing"),
        ({"cause": "gpu-out-of-memory", "during": "serving", "is_contained": True}, 0, "nothing"),
    ],
)
def test_what_a_spare_may_inherit(facts, restarts, inherits):
    history = History(Settings(model="m"), has_worked=True, restarts=restarts)
    assert (
        decide(history, incident(**{"cause": "worker-died"} | facts), {}, now=0).inherits
        == inherits
    )


def test_a_first_start_that_cannot_use_its_keeper_goes_on_without():
    decision = decide(History(Settings(model="m")), incident(cause="keeper-failed"), {}, now=0)
    assert not (decision.gives_up or decision.history.settings.keeper)
    assert "--no-keeper" in decision.remedy


@pytest.mark.parametrize(
    ("cause", "during"), [("kv-cache-too-small", None), ("gpu-out-of-memory", "loading")]
)
def test_a_start_that_lacks_memory_is_tried_once_more_if_weights_could_move(cause, during):
    first, lack = History(Settings(model="m")), incident(cause, during, could_offload=True)
    decision = decide(first, lack, {}, 0)
    assert decision.history.is_tight and not decision.gives_up
    assert decide(decision.history, lack, {}, 1).gives_up
    assert decide(first, incident(cause, during), {}, 0).gives_up
    assert not decide(first.after_start(2048), lack, {}, 0).history.is_tight
