"""The step loop with grammars, whatever the order and the speed at which their threads work."""

import dataclasses
from collections import deque
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from inspan.core.protocol.messages import Abort, Ready, Submit
from inspan.core.protocol.request import Constraint
from inspan.core.protocol.step import Masks
from inspan.core.settings import Settings
from inspan.engine.grammar import guides
from inspan.engine.loop import StepLoop
from tests.capacities import make_capacity
from tests.scheduler.mock_worker import VOCABULARY, Worker
from tests.scheduler.simulation import make_request, undisturbed
from tests.scheduler.strategies import capacities, requests

FORMS = st.sampled_from([None, "endless", "endless", "ends", "fails", "invalid", "marked"])
EVENTS = st.sampled_from(["step", "step", "step", "job", "job", "newest job", "late", "abort"])
TURNING_POINT = 3  # the output length at which a grammar ends, fails or begins


@dataclasses.dataclass
class Matcher:
    """Its mask spells the output that it follows."""

    form: str
    output: list[int]

    @property
    def has_begun(self):
        return self.form != "marked" or len(self.output) >= TURNING_POINT

    def feed(self, token):
        self.output.append(token)

    def mask(self):
        if len(self.output) == TURNING_POINT and self.form == "fails":
            raise ValueError("too complex")
        if len(self.output) == TURNING_POINT and self.form == "ends":
            return None
        return bytes([VOCABULARY, *self.output])


def compiler(constraint):
    if constraint.source == "invalid":
        raise ValueError("invalid")
    return lambda _: Matcher(constraint.source, [])


class Rig:
    """The front, the workers, the threads and the clock around a real step loop."""

    size = 1

    def __init__(self, capacity, stages, monkeypatch):
        self.requests, self.tokens, self.endings = {}, {}, {}
        self.jobs, self.steps, self.deadlines = deque(), deque(), []
        self._orders, self._replies, self._masks = [], [], {}
        self._worker = Worker(capacity)
        self.group = SimpleNamespace(
            send_to_all=self._launch, channels=[SimpleNamespace(send=self._sample)]
        )
        pool = SimpleNamespace(submit=self.jobs.append)
        self.compiling = self.quick_masks = self.slow_masks = pool
        self.reply = self._replies.append
        monkeypatch.setattr(guides, "Deadline", self._deadline)
        layout = Settings(model="", pipeline_parallel_size=stages)
        self.model = self.times = None
        self.notify, self.wants_parking = print, False
        self.loop = StepLoop(self, self, layout, Ready(capacity, [], 0), [], 0)
        self.loop._guides = guides.Guides(self.loop._scheduler, compiler, lambda: self)

    def add(self, request, form):
        request = replace(request, constraint=form and Constraint("regex", form))
        self.requests[request.id], self.tokens[request.id] = request, []
        self._orders.append(Submit([request]))
        self.happen("nothing")

    def happen(self, event):
        ended = []
        if event == "step" and self.steps and not self.steps[0].awaits_masks:
            ended = [self.steps.popleft().result]
        elif event.endswith("job") and self.jobs:
            (self.jobs.popleft() if event == "job" else self.jobs.pop())()
        elif event == "late":
            for deadline in self.deadlines:
                deadline.passed = True
        elif event == "abort":
            self.endings.setdefault(max(self.requests), "aborted")
            self._orders.append(Abort([max(self.requests)]))
        self.loop._take_orders()
        self.loop._advance(ended)

    def orders(self):
        orders, self._orders = self._orders, []
        return orders

    def run_replies(self):
        while self._replies:
            self._replies.pop(0)()

    def send(self, report):
        for output in report.outputs:
            request, made = self.requests[output.request_id], self.tokens[output.request_id]
            assert request.id not in self.endings
            if output.tokens:
                matcher = request.constraint and Matcher(request.constraint.source, made)
                wanted = matcher.mask() if matcher and matcher.has_begun else None
                assert self._masks.get((request.id, len(request.prompt) + len(made))) == wanted
                made += output.tokens
            fault = output.fault and output.fault.cause
            if ending := output.finish_reason or fault or (output.refusal and "refused"):
                self.endings[request.id] = ending

    def _deadline(self, waiting_for, _):
        deadline = SimpleNamespace(passed=False)
        if waiting_for == "masks":
            self.deadlines.append(deadline)
        return deadline

    def _launch(self, plan):
        assert not any(step.awaits_masks for step in self.steps)
        rows, result = self._worker.run(plan)
        places = [(row.tenant.request_id, row.tenant.position) for row in rows]
        self.steps.append(SimpleNamespace(result=result, places=places, awaits_masks=True))
        self.loop._timeouts.clear()
        if not plan.awaits_masks:
            self._sample(Masks())

    def _sample(self, masks):
        step = self.steps[-1]
        assert step.awaits_masks
        step.awaits_masks = False
        pairs = zip(masks.bits, masks.rows, strict=True)
        by_row = {row: bits for bits, rows in pairs for row in rows}
        self._masks |= {place: by_row.get(row) for row, place in enumerate(step.places)}


def expected(request):
    tokens, ending = undisturbed(request)
    form = request.constraint and request.constraint.source
    if form == "invalid":
        return [], "refused"
    goes_past = len(tokens) + (ending == "nan-logits") > TURNING_POINT
    if form in ("ends", "fails") and goes_past:
        return tokens[:TURNING_POINT], "stop" if form == "ends" else "refused"
    return tokens, ending


@settings(
    max_examples=300,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(capacities(), st.sampled_from([1, 1, 2, 3]), st.data())
def test_each_token_has_its_own_mask_and_nothing_leaks(capacity, stages, data):
    length = capacity.max_model_len
    with pytest.MonkeyPatch.context() as monkeypatch:
        rig = Rig(capacity, stages, monkeypatch)
        rig.loop._sampling_rank = 0
        random = data.draw(st.randoms(use_true_random=True))
        for request_id in range(data.draw(st.integers(1, 6))):
            request = data.draw(requests(request_id, [([1] * length, [])], length))
            rig.add(request, data.draw(FORMS))
            for event in data.draw(st.lists(EVENTS, max_size=8)):
                rig.happen(event)
        while rig.jobs or rig.steps:
            rig.happen(random.choice(["step", "step", "job", "newest job", "late"]))

    assert not rig.loop._guides and not any(rig.loop._scheduler.occupancy.used)
    for request_id, request in rig.requests.items():
        tokens, ending = expected(request)
        if rig.endings[request_id] == "aborted":
            assert rig.tokens[request_id] == tokens[: len(rig.tokens[request_id])]
        else:
            assert (rig.tokens[request_id], rig.endings[request_id]) == (tokens, ending)


@pytest.fixture
def pair(monkeypatch):
    """A constrained request and a free one, and the constrained one's grammar has compiled."""
    rig = Rig(make_capacity(64, 4, 64, 4, 100), 1, monkeypatch)
    rig.add(make_request(0, [1, 2], 8), "endless")
    rig.happen("job")
    rig.add(make_request(1, [1, 2], 8), None)
    assert len(undisturbed(rig.requests[1])[0]) == 8
    return rig


def test_the_next_forward_pass_is_sent_before_its_mask_can_be_made(pair):
    assert [step.awaits_masks for step in pair.steps] == [False, True]
    assert pair.tokens[0] == []


def test_a_mask_that_never_comes_holds_up_no_other_request(pair):
    pair.happen("step")
    pair.happen("late")
    while pair.steps:
        assert not pair.steps[0].awaits_masks
        pair.happen("step")
    assert pair.endings == {1: "length"}
    while pair.jobs or pair.steps:
        pair.happen("job")
        pair.happen("step")
    assert pair.tokens[0] == pair.tokens[1]
