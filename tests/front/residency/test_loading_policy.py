"""The policy under seeded traffic, on a clock of the test's own; and the division of memory."""

import itertools
import random
from dataclasses import dataclass, field

import pytest

from inspan.front.residency import policy
from inspan.front.residency.policy import WHOLE, Plan, Standing, decide, fit_together
from inspan.front.residency.shares import Need, Room, claims_of

LOAD_SECONDS = 3.0
LONGEST_REQUEST = 8.0
TURN = policy.turn_seconds(LOAD_SECONDS)
END = 600.0


@dataclass
class Model:
    claim: dict
    is_loaded: bool = False
    is_draining: bool = False
    waiting_since: float | None = None
    last_used: float = 0.0
    turn_ends: float = 0.0
    running: int = 0
    held: list = field(default_factory=list)

    def standing(self):
        facts = self.is_loaded, self.is_draining, self.running > 0, self.waiting_since
        return Standing(self.claim, *facts, self.last_used, self.turn_ends)


class Traffic:
    """Each client sends its next request a pause after its last has ended.

    The policy is asked only at a change or at its `again_at`, so a wrong one starves clients.
    """

    def __init__(self, claims, clients, most=None, idle=None, seed=0, longest=LONGEST_REQUEST):
        self.models = [Model(claim) for claim in claims]
        self.most, self.idle, self.longest, self.random = most, idle, longest, random.Random(seed)
        self.events, self.now, self.is_moving, self.again_at = [], 0.0, False, None
        self.loads, self.waits, self.sent = 0, [], 0
        for client in clients:
            self.after(self.random.random(), self.arrive, client)
        while self.events or self.again_at is not None:
            self.events.sort(key=lambda event: event[0])
            if self.events and (self.again_at is None or self.events[0][0] <= self.again_at):
                self.now, action, argument = self.events.pop(0)
                action(argument)
            else:
                self.now = max(self.now, self.again_at)
            assert self.now < 3 * END
            self.review()

    def after(self, seconds, action, argument):
        self.events.append((self.now + seconds, action, argument))

    def arrive(self, client):
        self.sent += 1
        self.models[client[0]].held.append((self.now, client))

    def end(self, client):
        model = self.models[client[0]]
        model.running, model.last_used = model.running - 1, self.now
        if self.now < END:
            self.after(self.random.uniform(0, client[1]), self.arrive, client)

    def loaded(self, model):
        model.is_loaded, model.waiting_since, self.is_moving = True, None, False
        model.last_used, model.turn_ends = self.now, self.now + TURN

    def start_held(self):
        for model in self.models:
            while model.held and model.is_loaded and not model.is_draining:
                since, client = model.held.pop()
                self.waits.append(self.now - since)
                model.running, model.last_used = model.running + 1, self.now
                self.after(self.random.uniform(0.01, self.longest), self.end, client)
            if model.held and not model.is_loaded and model.waiting_since is None:
                model.waiting_since = self.now

    def review(self):
        self.start_held()
        self.again_at = None
        if self.is_moving:
            return
        plan = decide([model.standing() for model in self.models], self.most, self.idle, self.now)
        self.again_at = plan.again_at
        for at, model in enumerate(self.models):
            model.is_draining = at in plan.drain
        self.start_held()
        if plan.load is not None:
            wanted = self.models[plan.load]
            staying = [model.claim for model in self.models if model.is_loaded]
            assert len(staying) < (self.most or 99)
            for device in wanted.claim:
                assert sum(claim.get(device, 0) for claim in [*staying, wanted.claim]) <= WHOLE
            self.is_moving, self.loads = True, self.loads + 1
            self.after(LOAD_SECONDS, self.loaded, wanted)
        elif plan.unload is not None:
            leaving = self.models[plan.unload]
            assert leaving.is_loaded and not leaving.running
            leaving.is_loaded = leaving.is_draining = False
            self.review()


@pytest.mark.parametrize("seed", range(40))
def test_what_is_loaded_fits_and_nobody_starves(seed):
    draw = random.Random(seed)
    count = draw.randint(2, 5)
    places = [draw.choice([(0,), (0,), (1,), (0, 1)]) for _ in range(count)]
    claims = [dict.fromkeys(own, draw.choice([100, 400, 600, WHOLE])) for own in places]
    clients = [(draw.randrange(count), draw.choice([0, 0.5, 5, 60])) for _ in range(8)]
    traffic = Traffic(
        claims, clients, draw.choice([None, 1, 2]), draw.choice([None, 0.2, 20]), seed
    )
    assert len(traffic.waits) == traffic.sent
    assert max(traffic.waits) <= count * (LOAD_SECONDS + TURN + LONGEST_REQUEST)
    if traffic.idle:
        assert not any(model.is_loaded for model in traffic.models)


def test_two_busy_models_take_turns_of_many_requests(monkeypatch):
    def requests_a_load():
        traffic = Traffic([{0: WHOLE}] * 2, [(0, 0.3), (1, 0.3)], longest=0.5)
        return traffic.sent / traffic.loads

    assert requests_a_load() > 20
    monkeypatch.setattr(policy, "PAUSE_SECONDS", 0.0)
    assert requests_a_load() < 2


def test_models_that_fit_are_each_loaded_once():
    claims = [{0: 600}, {0: 400}, {1: WHOLE}]
    assert Traffic(claims, [(0, 0), (1, 5), (2, 60)]).loads == 3


def test_the_least_recently_used_leaves_but_not_one_whose_place_would_not_help():
    def loaded(part, last_used, device=0):
        return Standing({device: part}, is_loaded=True, last_used=last_used)

    wanted = Standing({0: 450}, waiting_since=99.0)
    models = [loaded(WHOLE, 1, device=1), loaded(50, 2), loaded(450, 4), loaded(450, 3), wanted]
    assert decide(models, None, None, 100.0) == Plan(unload=3, drain={3})
    models[3] = models[3]._replace(is_busy=True)
    assert decide(models, None, None, 100.0) == Plan(unload=2, drain={2})


def test_a_drain_ends_when_nobody_waits_any_more():
    draining = Standing({0: WHOLE}, is_loaded=True, is_draining=True, is_busy=True)
    assert decide([draining, Standing({0: WHOLE})], None, None, 5.0) == Plan()


@pytest.mark.parametrize("seed", range(40))
def test_models_share_a_device_exactly_if_their_needs_fit(seed):
    draw = random.Random(seed)
    sizes = [draw.choice([draw.randint(1, 300), draw.randint(1, 1200)]) for _ in range(6)]
    most = draw.choice([None, 2, 3])
    claims = claims_of([Need({0: size}) for size in sizes], {0: Room(1111, WHOLE)}, most)
    assert all(claim[0] >= min(size, WHOLE) for claim, size in zip(claims, sizes, strict=True))
    for count in range(2, (most or 6) + 1):
        for some in itertools.combinations(range(6), count):
            fits = sum(sizes[at] for at in some) <= WHOLE
            assert fit_together([claims[at] for at in some], most) == fits


def test_a_small_model_stays_beside_either_of_two_large_ones_and_little_is_left_over():
    needs = [Need({0: size}) for size in (40, 50, 2, 71)]
    assert claims_of(needs, {0: Room(80, 72)}, None) == [{0: 953}, {0: 962}, {0: 37}, {0: WHOLE}]


def test_shares_that_the_user_gave_may_come_to_the_whole_device():
    needs = [Need({0: 40}, is_fixed=True)] * 2
    assert claims_of(needs, {0: Room(80, 72)}, None) == [{0: 500}] * 2
