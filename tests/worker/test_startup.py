"""The order of a rank's start."""

from itertools import pairwise
from unittest.mock import Mock

import pytest

from inspan.core.protocol.cuts import Cuts
from inspan.core.protocol.pools import StepLimits
from inspan.worker.start import startup
from tests.capacities import make_capacity


@pytest.mark.parametrize("graph_tokens", [0, 16], ids=["eager", "graphs"])
def test_ranks_meet_between_compiling_and_the_next_collective(graph_tokens, monkeypatch):
    """One may compile for minutes what another has on disk, and a device's sum would give up."""
    events, capacity = [], make_capacity(32, 2, 16, 4, 8, graph_tokens=graph_tokens, drafts=3)

    class Watched(startup.Startup):
        def _ask(self, report, kind):
            if kind is Cuts:
                return Cuts()
            return capacity if kind is not StepLimits else StepLimits(32, 2, 16, 4, drafts=3)

        def _compile(self, runner, plans):
            events.append("compile")

        def _meet(self, topic):
            events.append("meet")

        _connect = _describe = Mock()

    def step(*_):
        events.append("collective")

    monkeypatch.setattr(startup, "open_device", lambda *_: Mock(is_gpu=True, taken=lambda *_: 0))
    runner = Mock(launch=step, capture=step)
    monkeypatch.setattr(startup, "runner_for", lambda _: Mock(return_value=runner))
    loader = Mock(offload=None)
    loader.load_model.return_value = loader.load_drafter.return_value = Mock(), None
    monkeypatch.setattr(startup, "ModelLoader", lambda *_: loader)
    monkeypatch.setattr(startup, "measure_drafts", step)
    load = Mock(keeper=None, inherited=None, **{"placement.ranks": range(2), "model.lora": None})
    Watched(load, Mock(), Mock()).run()
    assert [after for event, after in pairwise(events) if event == "compile"] == ["meet"] * 2
