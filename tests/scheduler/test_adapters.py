import random
from collections import deque

import pytest

from inspan.core.model.lora import Adapter
from inspan.core.protocol.step import NO_ADAPTER, StepResult
from inspan.scheduler.scheduler import Scheduler
from tests.scheduler.simulation import make_request
from tests.scheduler.test_policy import capacity

PROMPT = list(range(10, 22))


class Rig:
    """Checks that each row's adapter is in its slot, and that no page passes between adapters."""

    def __init__(self, slots, pages=256, seqs=16):
        self._capacity = capacity(pages, seqs, step_tokens=64)
        self.scheduler = Scheduler(self._capacity, adapter_slots=slots)
        self.names, self.ended, self.loads = [], [], []
        self._held, self._tenants, self._tables, self._writers = {NO_ADAPTER: ""}, {}, {}, {}
        self._results = deque()

    def add(self, name, max_tokens=6):
        adapter = Adapter(name.encode(), name) if name else None
        self.scheduler.add(make_request(len(self.names), PROMPT, max_tokens, adapter=adapter))
        self.names.append(name)
        return len(self.names) - 1

    def step(self):
        while len(self._results) < 2 and (plan := self.scheduler.plan()):
            self._results.append(self._run(plan))
        if not self._results:
            return False
        outputs = self.scheduler.complete(self._results.popleft())
        self.ended += [output.request_id for output in outputs if output.finish_reason]
        return True

    def drain(self):
        while self.step():
            pass
        assert self.scheduler.occupancy.waiting == self.scheduler.occupancy.running == 0

    def _run(self, plan):
        self.loads += [load.path for load in plan.adapters]
        self._held |= {load.slot: load.path for load in plan.adapters}
        for request_id, admission in zip(self.scheduler.just_started, plan.admissions, strict=True):
            self._tenants[admission.slot] = self.names[request_id], admission
        for grant in plan.grants:
            self._tables.setdefault(grant.slot, [])[grant.first :] = grant.pages
        tokens, size = [], self._capacity.page_size
        for slot, start, count in zip(plan.slots, plan.starts, plan.counts, strict=True):
            (name, admission), pages = self._tenants[slot], self._tables[slot]
            assert self._held[admission.adapter] == name
            assert all(self._writers[page] == name for page in pages[: start // size])
            self._writers |= dict.fromkeys(pages[start // size : -(-(start + count) // size)], name)
            tokens.append([1] * (start + count >= len(admission.tokens)))
        return StepResult(tokens)


@pytest.mark.parametrize("seed", range(30))
def test_any_traffic_runs_with_its_own_adapter_and_pages(seed):
    draw = random.Random(seed)
    rig, aborted = Rig(draw.randint(1, 3), pages=draw.choice([12, 64]), seqs=6), set()
    for _ in range(120):
        if draw.random() < 0.5:
            rig.add(draw.choice(["", *"abcde"]), draw.randint(1, 12))
        if rig.names and draw.random() < 0.15:
            aborted.add(victim := draw.choice(range(len(rig.names))[-8:]))
            rig.scheduler.abort(victim)
        if draw.random() < 0.8:
            rig.step()
    rig.drain()
    assert aborted.union(rig.ended) == set(range(len(rig.names)))


def test_adapters_that_take_turns_still_run_in_batches():
    rig = Rig(slots=1)
    for name in "ab" * 6:
        rig.add(name)
    rig.drain()
    assert rig.loads == ["a", "b"]


def test_a_busy_adapter_neither_starves_another_nor_holds_up_the_base():
    rig = Rig(slots=1)
    rig.add("a", max_tokens=12)
    waiting, plain = rig.add("b"), rig.add("", max_tokens=1)
    for step in range(40):
        rig.step()
        if step % 3 == 0:
            rig.add("a")
    assert rig.ended[0] == plain
    assert waiting in rig.ended
