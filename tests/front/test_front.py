"""The front over engines that do only what a test tells them to."""

import asyncio
import contextlib
import errno
import sys

import pytest
from msgspec.structs import replace

from inspan.core.errors import Fault, InspanError
from inspan.core.protocol.messages import Incident, Occupancy, Ready, Report, Submit
from inspan.core.protocol.request import Output
from inspan.core.settings import Settings
from inspan.front.front import Front
from inspan.front.replicas import replica
from inspan.front.requests.params import SamplingParams
from inspan.front.requests.prompts import Job, Prompt
from tests.capacities import make_capacity
from tests.serving import write_tiny_model

DEATH = Incident(cause="worker-died", seen="It died.", fix="")
LAST_WORDS = Fault("gpu-faulty", "It is gone.", "")


class Puppet:
    pid = 0
    is_open = True

    def __init__(self, on_message, stall_timeout):
        self.say = on_message
        self.sent = []
        self.send = self.sent.append

    def lose(self, incident):
        self.is_open = False
        self.say(incident)

    def hang_up(self):
        pass

    def reap(self):
        pass

    @property
    def requests(self):
        return [request for m in self.sent if isinstance(m, Submit) for request in m.requests]

    def get_ready(self, length=64):
        self.say(Ready(make_capacity(length, 8, 64, 16, 100), [], 0))

    def step(self, *outputs):
        self.say(Report(list(outputs), Occupancy(), stepped=True))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_tiny_model(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def run(model, monkeypatch, tmp_path):
    """Runs `scenario(front)` once `replicas` have started, or with `start` left to it."""
    monkeypatch.setattr(replica, "EngineLink", Puppet)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    async def play(scenario, replicas, starts):
        settings = Settings(
            model=model, load_format="dummy", skip_tokenizer_init=True, data_parallel_size=replicas
        )
        with contextlib.closing(Front(replace(settings, keeper=False))) as front:
            if starts:
                await bring_up(front, front.start())
            await scenario(front)

    return lambda scenario, replicas=1, starts=True: asyncio.run(
        asyncio.wait_for(play(scenario, replicas, starts), 20)
    )


def engines(front):
    return [replica._engine for replica in front.replicas]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def bring_up(front, work):
    starting = asyncio.create_task(work)
    await until(lambda: front.replicas)
    for engine in engines(front):
        engine.get_ready()
    while not starting.done():
        await asyncio.sleep(0.01)
        for engine in engines(front):
            engine.step()
    starting.result()


def ask(front):
    job = Job(SamplingParams(max_tokens=None), [Prompt([1] * 10)])
    return front.generate([front.admission.check(job)], streams=False)


def test_a_start_ends_only_with_a_token(run):
    async def scenario(front):
        (engine,), starting = engines(front), asyncio.create_task(front.start())
        engine.get_ready()
        await until(lambda: engine.requests)
        engine.say(DEATH)
        engine.get_ready()
        await until(lambda: starting.done() or len(engine.requests) == 2)
        assert front.state == "starting"
        engine.step()
        await starting

    run(scenario, starts=False)


def test_a_restart_with_a_shorter_context_shortens_a_reply_and_does_not_lose_it(run):
    async def scenario(front):
        (engine,) = engines(front)
        with ask(front) as generation:
            engine.step(Output(engine.requests[-1].id, [5]))
            engine.say(DEATH)
            engine.get_ready(length=48)
            assert (engine.requests[-1].output, engine.requests[-1].max_tokens) == ([5], 38)
            engine.say(DEATH)
            engine.get_ready(length=11)
            with pytest.raises(InspanError, match=r"kv-cache-too-small.*11 tokens"):
                await generation.whole()

    run(scenario)


def test_requests_outlast_a_sleep_and_go_on_from_their_tokens(run):
    async def scenario(front):
        (before,) = engines(front)
        with ask(front):
            before.step(Output(before.requests[-1].id, [5]))
            await front.sleep()
            with ask(front):
                pass  # its client has left
            with ask(front):
                assert (front.state, front.is_busy, front.open_requests) == ("sleeping", False, 2)
                await front.require_health(1)
                await bring_up(front, front.wake())
                (after,) = engines(front)
                assert [one.output for one in after.requests if len(one.prompt) > 1] == [[5], []]
                assert front.state == "ready"

    run(scenario)


def test_a_wake_that_fails_keeps_the_open_requests_and_can_be_tried_again(run):
    async def scenario(front):
        await front.sleep()
        with ask(front) as generation:
            waking = asyncio.create_task(front.wake())
            await until(lambda: front.replicas)
            engines(front)[0].say(LAST_WORDS)
            with pytest.raises(InspanError, match="gpu-faulty"):
                await waking
            assert front.state == "sleeping" and not generation.has_failed
            await bring_up(front, front.wake())
            assert (front.state, len(front.replicas), front.is_busy) == ("ready", 2, True)

    run(scenario, replicas=2)


def test_scaling_down_ends_a_broken_replica_before_a_sound_one(run):
    async def scenario(front):
        engines(front)[0].say(DEATH)
        await front.scale(1)
        assert front.state == "ready"

    run(scenario, replicas=2)


def test_a_failed_scaling_that_leaves_no_replica_fails_the_open_requests(run):
    async def scenario(front):
        with ask(front) as generation:
            scaling = asyncio.create_task(front.scale(3))
            await until(lambda: len(front.replicas) == 3)
            for engine in engines(front)[:2]:
                engine.say(LAST_WORDS)
            with pytest.raises(InspanError, match="gpu-faulty"):
                await scaling
            assert front.state == "failed" and generation.has_failed

    run(scenario)


def test_an_engine_that_cannot_be_started_again_fails_the_open_requests(run, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    async def scenario(front):
        with ask(front) as generation:
            monkeypatch.setattr(replica, "EngineLink", refuse)
            engines(front)[0].lose(DEATH)
            with pytest.raises(InspanError, match="Too many open files"):
                await generation.whole()

    run(scenario)


def test_a_log_on_a_full_disk_stops_no_recovery(run, monkeypatch):
    class FullLog:
        def write(self, text):
            raise OSError(errno.ENOSPC, "No space left on device")

    async def scenario(front):
        (engine,) = engines(front)
        with ask(front), monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", FullLog())
            engine.say(DEATH)
            engine.get_ready()
            assert engine.requests[-1] == engine.requests[-2]

    run(scenario)
