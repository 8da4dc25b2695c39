"""A model that makes room for another on a CPU gives up its workers, and keeps its pages."""

import asyncio

from inspan.core.settings import Settings
from inspan.front.requests.params import SamplingParams
from inspan.front.requests.prompts import Job, Prompt
from inspan.front.residency import loader as loading
from inspan.front.residency.loader import Loader, Rules
from inspan.front.residency.needs import Devices
from inspan.front.residency.shares import Room
from tests.parity.support import on_the_cpu
from tests.public_surface import ROOT

ROOM_FOR_ONE = Devices({0: Room(1 << 30, 1 << 20, is_hosts=True)}, are_gpus=False)


async def ask(resident):
    job = Job(SamplingParams(max_tokens=8, temperature=0), [Prompt(list(range(100, 140)))])
    with resident.front.generate([resident.front.admission.check(job)], False) as generation:
        (delta,) = await generation.whole()
        return delta.tokens, generation.completions[0].cached_tokens


@on_the_cpu
def test_pages_survive_a_swap_that_keeps_no_weights_but_not_the_deepest_sleep(monkeypatch):
    monkeypatch.setattr(loading, "find_devices", lambda _: ROOM_FOR_ONE)
    monkeypatch.setattr("inspan.front.residency.policy.PAUSE_SECONDS", 0.0)
    plain = {"load_format": "dummy", "skip_tokenizer_init": True, "spare_worker": False}
    folder = str(ROOT / "benchmarks/shapes/tiny")

    async def play():
        models = [(f"m{at}", Settings(model=folder, seed=at, **plain)) for at in range(2)]
        loader = Loader(models, Rules(None, None, 60, None))
        try:
            await loader.start()
            first, second = loader.residents
            tokens, _ = await ask(first)
            assert (await ask(second))[1] == 0 and first.sleep_level == 2
            assert await ask(first) == (tokens, 32)
            (sleeper,) = second.front._sleepers
            await loader.sleep([second], 2, drains=True)
            assert not sleeper.keeping.has_keepers
        finally:
            loader.close()

    asyncio.run(asyncio.wait_for(play(), 120))
