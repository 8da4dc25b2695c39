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


@pytest.mark.parametrize("has_bare_machine", [False, True])
def test_a_cpu_stage_takes_a_cpu_and_prefers_a_machine_without_a_card(
    monkeypatch, has_bare_machine
):
    monkeypatch.setattr(reservation, "ray", ray := Mock())
    monkeypatch.setattr(reservation, "ask_head", lambda call, *_, **__: call())
    rich, bare = {"GPU": 1, "CPU": 32}, {"CPU": 4}
    nodes = [Node("a", "a", "a", True, rich, rich), Node("b", "b", "b", False, bare, bare)]
    settings = Settings(model="m", pipeline_parallel_size=2, cpu_stages=1)
    held = reservation.reserve(settings, "GPU", b"", lambda: nodes[: 1 + has_bare_machine])
    (bundles,) = ray.util.placement_group.call_args.args
    assert [agent.node.id for agent in held.agent_of_rank] == [
        "b" if has_bare_machine else "a",
        "a",
    ]
    taken = [(bundle.get("CPU"), bundle.get("GPU")) for bundle in bundles]
    assert taken == ([(1, None), (None, 1)] if has_bare_machine else [(1, 1)])
