"""The loader over real fronts, whose engines answer at once."""

import asyncio
import contextlib

import pytest

from inspan.core.errors import Fault, InspanError
from inspan.core.protocol.messages import Model, Occupancy, Ready, Report, Start, Submit, WorkerInfo
from inspan.core.protocol.request import Output
from inspan.core.settings import Settings
from inspan.front.model.served_model import open_model
from inspan.front.replicas import replica
from inspan.front.requests.params import SamplingParams
from inspan.front.requests.prompts import Job, Prompt
from inspan.front.residency import loader as loading
from inspan.front.residency import resident as residents
from inspan.front.residency.loader import Loader, Rules
from inspan.front.residency.needs import Devices
from inspan.front.residency.shares import Need, Room
from tests.capacities import make_capacity
from tests.public_surface import ROOT
from tests.serving import write_tiny_model

GIB = 1 << 30
CARD = Devices({0: Room(80 * GIB, 72 * GIB)}, are_gpus=True)
WORKER = WorkerInfo(0, "host", 0, "cuda:0", "card", "float16", "triton", 0)


class Engine:
    pid, is_open = 0, True

    def __init__(self, on_message, *_):
        self.say = lambda message: asyncio.get_running_loop().call_soon(on_message, message)

    def send(self, message):
        if isinstance(message, Start):
            self.settings = message.settings
        elif isinstance(message, Model):
            ready = Ready(make_capacity(64, 8, 64, 16, 100), [WORKER], 0)
            self.say(self.fault(self.settings) or ready)
        elif isinstance(message, Submit):
            outputs = [Output(one.id, [5], finish_reason="length") for one in message.requests]
            self.say(Report(outputs, Occupancy(), stepped=True))

    def hang_up(self):
        self.say = lambda _: None

    def reap(self):
        pass


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_tiny_model(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def run(folder, monkeypatch):
    """Runs `scenario(loader, *residents)`. A model's seed is its number, for `fault` to go by."""
    monkeypatch.setattr(replica, "EngineLink", Engine)
    monkeypatch.setattr(loading, "find_devices", lambda _: CARD)
    monkeypatch.setattr("inspan.front.residency.policy.PAUSE_SECONDS", 0.0)
    plain = {"model": folder, "load_format": "dummy", "skip_tokenizer_init": True}

    def run(scenario, count=2, fault=lambda _: None, most=None, idle=None, wait=20):
        async def play():
            models = [(f"m{at}", Settings(**plain, seed=at)) for at in range(count)]
            with contextlib.closing(Loader(models, Rules(most, idle, wait, None))) as loader:
                await loader.start()
                await scenario(loader, *loader.residents)

        monkeypatch.setattr(Engine, "fault", staticmethod(fault), raising=False)
        asyncio.run(asyncio.wait_for(play(), 20))

    return run


async def ask(resident):
    resident.require_ready()
    job = resident.front.admission.check(Job(SamplingParams(max_tokens=1), [Prompt([1])]))
    with resident.front.generate([job], streams=False) as generation:
        (delta,) = await generation.whole()
    assert delta.tokens == [5]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def test_a_model_that_outgrows_its_share_runs_alone_and_its_request_is_not_lost(run):
    is_tight = []

    def fault(settings):
        has_a_share = settings.seed == 1 and settings.gpu_memory_utilization
        return is_tight and has_a_share and Fault("gpu-out-of-memory", "It is full.", "")

    async def scenario(loader, first, second):
        assert first.front.settings.gpu_memory_utilization == 35 / 80
        await loader.sleep([second], 2, drains=True)
        second.sleep_order = None
        is_tight.append(True)
        await ask(second)
        assert (first.state, second.state) == ("sleeping", "ready")

    run(scenario, fault=fault)


def test_a_model_that_fails_to_load_is_refused_for_a_time_and_then_tried_again(run, monkeypatch):
    monkeypatch.setattr(residents, "_FIRST_RETRY_SECONDS", 3600)
    faults = [Fault("model-damaged", "It is cut short.", "")] * 2

    async def scenario(loader, broken, sound):
        assert (loader.state, broken.state, sound.state) == ("ready", "failed", "ready")
        for left in (1, 0):
            with pytest.raises(InspanError, match="cut short"):
                await ask(broken)
            assert len(faults) == left
            broken.retry_at = 0.0
        await ask(broken)
        assert (broken.state, broken.fault) == ("ready", None)

    run(scenario, fault=lambda settings: settings.seed == 0 and faults and faults.pop())


def test_a_start_fails_only_if_every_model_does(run):
    with pytest.raises(InspanError, match="gpu-faulty"):
        run(None, most=1, fault=lambda _: Fault("gpu-faulty", "It is gone.", ""))


def test_an_idle_model_leaves_and_a_request_brings_it_back(run):
    async def scenario(loader, lone):
        for loads in (2, 3):
            await until(lambda: loader.state == "sleeping")
            await ask(lone)
            assert lone.loads == loads

    run(scenario, count=1, idle=0.02)


def test_a_held_request_has_a_deadline_and_hears_of_a_shutdown(run):
    async def scenario(loader, first, _):
        await loader.sleep([first], 1, drains=True)
        with pytest.raises(InspanError, match=r"(?s)m0 was not loaded within 0\.05 s.*wake_up"):
            await ask(first)
        asyncio.get_running_loop().call_soon(loader.stop)
        with pytest.raises(InspanError, match="shut-down"):
            await ask(first)

    run(scenario, wait=0.05)


def test_a_replica_that_fails_before_its_turn_to_sleep_loses_no_held_request(run, monkeypatch):
    async def sleep(self, _):
        await until(lambda: held.deferred)
        self._hear(Fault("worker-died", "It is gone.", ""))
        return False

    async def scenario(loader, lone):
        nonlocal held
        held, sleeping = lone.front.dispatcher, asyncio.create_task(loader.sleep([lone], 1, True))
        await until(lambda: not lone.is_loaded)
        asking = asyncio.create_task(ask(lone))
        await sleeping
        await loader.wake([lone])
        await asking

    held = None
    monkeypatch.setattr(replica.Replica, "sleep", sleep)
    run(scenario, count=1)


def test_requests_for_many_models_at_once_are_all_answered(run):
    async def scenario(loader, *models):
        await asyncio.gather(*map(ask, models * 5))
        assert [model.loads for model in models] == [1] * 4
        await loader.wake(models[:1])
        assert [model.is_loaded for model in models] == [True, False, False, False]

    run(scenario, count=4, most=1)


def test_only_as_many_sleep_lightly_as_the_card_has_room_for_beside_the_budget(run, monkeypatch):
    small = Devices({0: Room(32 * GIB, 28 * GIB)}, are_gpus=True)
    monkeypatch.setattr(loading, "find_devices", lambda _: small)

    async def scenario(_, *models):
        for model in models:
            await ask(model)
        assert [model.sleep_level for model in models[:-1]] == [2, 2, 1, 1]

    run(scenario, count=5, most=1)


@pytest.mark.parametrize(
    ("are_gpus", "gib_each", "most", "sleepers"),
    [(True, 60, None, 0), (False, 25, 1, 0), (False, 8, 1, 3), (False, 25, None, 3)],
)
def test_weights_that_wait_in_the_devices_own_memory_leave_room_for_the_caches(
    are_gpus, gib_each, most, sleepers
):
    devices = Devices({0: Room(120 * GIB, 75 * GIB, is_hosts=True)}, are_gpus)
    assert devices.most_light_sleepers([Need({0: gib_each * GIB})] * 3, most) == sleepers


def test_the_need_of_an_8b_is_its_weights_a_context_and_a_little_more():
    shape = str(ROOT / "benchmarks/shapes/llama-3.1-8b")
    settings = Settings(model=shape, load_format="dummy", skip_tokenizer_init=True)
    weights, cache = 2 * 8_030_261_248, 32768 * (128 << 10)
    need = CARD.need(settings, open_model(settings, lambda _: None)).least[0]
    assert 2 * GIB < need - weights - cache < 4 * GIB
