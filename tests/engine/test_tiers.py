"""What the tiers are bound to, and when their bus counts as stalled."""

from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from inspan.core.protocol.messages import Model, Start
from inspan.core.protocol.pools import Costs, Full, Memory, StepLimits
from inspan.core.protocol.step import StepResult
from inspan.core.protocol.tiers import Tiers
from inspan.core.settings import Settings
from inspan.engine import tiers
from inspan.front.model.served_model import open_model
from inspan.scheduler.scheduler import Scheduler
from tests.capacities import make_capacity
from tests.public_surface import ROOT
from tests.scheduler.simulation import make_request

CAPACITY = make_capacity(64, 2, 64, 4, 16)


def test_a_copy_is_not_late_while_the_steps_before_it_take_their_time(monkeypatch):
    """A CPU's worker hears of it only after them, and each of their layers is progress."""
    monkeypatch.setattr(tiers, "WatchClock", lambda: lambda: now)
    now, workers = 0, Mock(size=1, stalled=lambda *_: TimeoutError())
    scheduler = Scheduler(replace(CAPACITY, tiers=Tiers("", (1,), (64,))))
    courier = tiers.Courier(scheduler, workers, 25, print)
    for number, length in enumerate((20, 36)):
        scheduler.add(make_request(number, [number] * length, 1))
        assert scheduler.plan()
        if number == 0:
            scheduler.complete(StepResult([[7]]))
    scheduler.tiers.host.keep_all()
    courier.send()
    assert workers.group.send_to_all.called
    now = 1000
    courier.watch([1])
    scheduler.complete(StepResult([[7]]))
    now += 20
    courier.watch([])
    now += 40
    with pytest.raises(TimeoutError):
        courier.watch([])


def test_pages_on_disk_are_bound_to_the_code_that_made_them(monkeypatch):
    """Every clone has the same version."""
    tiny = str(ROOT / "benchmarks/shapes/tiny")
    settings = Settings(model=tiny, load_format="dummy", skip_tokenizer_init=True, kv_disk_dir="d")
    model = Model(tiny, open_model(settings, lambda _: None).spec)
    costs = Costs(Memory(True, False, 0, 0, 0), [(Full(), 1024)], host_free=1 << 30)

    def binding():
        start, limits = Start(settings, 0, 0, False), StepLimits(64, 2, 64, 4)
        return tiers.choose_tiers(start, model, limits, CAPACITY, [costs], 1).binding

    before = binding()
    assert binding() == before
    monkeypatch.setattr(tiers, "exact_version", lambda: "another")
    assert binding() != before
