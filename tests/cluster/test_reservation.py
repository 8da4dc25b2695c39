"""A head that answers late must not leave devices in a placement group that nobody holds."""

import threading
from unittest.mock import Mock

import pytest

pytest.importorskip("ray")

from inspan.core.errors import InspanError
from inspan.core.settings import Settings
from inspan.engine.cluster import attach, reservation
from inspan.engine.cluster.nodes import Node


@pytest.mark.parametrize("slow_call", ["util.placement_group", "remote"])
def test_a_group_is_given_back_when_the_head_is_slow(monkeypatch, slow_call):
    ray, answers, removed = Mock(), threading.Event(), threading.Event()
    ray.util.remove_placement_group = lambda _: removed.set()
    ray.configure_mock(**{f"{slow_call}.side_effect": lambda _: answers.wait(30) and Mock()})
    monkeypatch.setattr(reservation, "ray", ray)
    monkeypatch.setattr(
        reservation, "ask_head", lambda call, _=0, **undo: attach.ask_head(call, 0.3, **undo)
    )
    node = Node("id", "host", "127.0.0.1", True, {"GPU": 1}, {"GPU": 1})
    with pytest.raises(InspanError, match="Ray's head"):
        reservation.reserve(Settings(model="m"), "GPU", b"", lambda: [node])
    answers.set()
    assert removed.wait(10)
