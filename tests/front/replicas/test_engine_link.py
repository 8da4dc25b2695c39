"""A real engine process is lost, and the event loop never waits for it."""

import asyncio
import os
import signal
import threading

import pytest

from inspan.core.ipc.process import Child
from inspan.front.replicas import engine_link
from inspan.front.replicas.engine_link import EngineLink


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGKILL, "signal 9"), (signal.SIGSTOP, "no progress")]
)
def test_the_loop_turns_while_a_lost_engine_is_ended(monkeypatch, number, words):
    stop, turned = Child.stop, threading.Event()

    async def lose_it():
        loop, heard = asyncio.get_running_loop(), asyncio.Queue()

        def stop_once_the_loop_has_turned(child, grace_seconds):
            loop.call_soon_threadsafe(turned.set)
            assert turned.wait(10)
            return stop(child, grace_seconds)

        monkeypatch.setattr(Child, "stop", stop_once_the_loop_has_turned)
        os.kill(EngineLink(heard.put_nowait, stall_timeout=0.5).pid, number)
        return await asyncio.wait_for(heard.get(), 30)

    monkeypatch.setattr(engine_link, "_START_SILENCE", 0)
    incident = asyncio.run(lose_it())
    assert incident.cause == "engine-died" and words in incident.seen
