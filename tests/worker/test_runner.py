"""A scheduler and a runner in one process, with recurrent state and images.

tests/parity checks the plainest way to run a request. However else it is run, it must not change.
"""

import contextlib
import zlib

import pytest
import torch
from msgspec.structs import replace

from inspan.core.model.spec import (
    AttentionSpec,
    DeltaNetSpec,
    GatedMlpSpec,
    LayerSpec,
    ModelSpec,
    RopeSpec,
)
from inspan.core.model.vision import VisionSpec
from inspan.core.protocol.request import Request, Sampling
from inspan.kernels.suite import REFERENCE, TRITON
from inspan.model.decoder import Decoder
from inspan.model.weights import Weights
from inspan.scheduler.scheduler import Scheduler
from inspan.worker.device import Device
from inspan.worker.step.rows import Bucket
from inspan.worker.step.runner import Runner
from tests.capacities import make_capacity
from tests.kernels.decoder_cases import RandomSource
from tests.kernels.support import DEVICE, runs_kernel
from tests.scheduler.simulation import make_image
from tests.worker.capturing import able_to_capture

HIDDEN, VOCAB, LENGTH = 32, 32, 64
SIZES = "layers hidden_size heads width patch_size side merge most_tokens image_token"
VISION = VisionSpec(
    kind="qwen3_5", activation="gelu", norm_eps=1e-6, **dict.fromkeys(SIZES.split(), 1)
)
MIXERS = (
    DeltaNetSpec(1, 1, 32, 32, taps=4),
    AttentionSpec(1, 1, 32, RopeSpec(100.0, axis_pairs=(6, 5, 5))),
)
LAYERS = tuple(LayerSpec(mixer, GatedMlpSpec(HIDDEN)) for mixer in MIXERS)
SPEC = ModelSpec("qwen3_5", VOCAB, HIDDEN, LAYERS, 1e-6, False, LENGTH, "float32", vision=VISION)


def request_with(request_id, length, *grids):
    images = (replace(make_image(start, side), rows=rows) for start, rows, side in grids)
    prompt = [(position * 7 + request_id) % VOCAB for position in range(length)]
    return Request(request_id, prompt, 3, Sampling(logprobs=0), images=tuple(images))


REQUESTS = [
    request_with(0, 30, (2, 3, 2), (12, 2, 5)),
    request_with(1, 3),
    request_with(2, 5, (1, 2, 2)),
]


class Rig:
    def __init__(self, kernels=REFERENCE, cache_dtype="auto", seqs=4, step_tokens=LENGTH, states=8):
        self.limits, self.towers_run = (
            make_capacity(LENGTH, seqs, step_tokens, 16, 16, states=states),
            0,
        )
        self.scheduler = Scheduler(self.limits)
        self.cached_tokens = {}
        weights = Weights(RandomSource(), torch.float32, DEVICE)
        self.decoder = decoder = Decoder(SPEC, kernels, weights, LENGTH, torch.float32)
        device = Device(DEVICE, "", 1, kernels, "float32", cache_dtype_name=cache_dtype)
        self.runner = Runner(decoder, device, None, self.limits, self._tower)
        self.runner.pools.allocate(self.limits.pools)

    def run(self, *requests, launching=contextlib.nullcontext):
        """Each request's tokens, with their log-probabilities."""
        made = {request.id: [] for request in requests}
        for request in requests:
            self.scheduler.add(request)
        while plan := self.scheduler.plan():
            with launching():
                pending = self.runner.launch(plan)
            for output in self.scheduler.complete(self.runner.collect(pending)):
                made[output.request_id].append((*output.tokens, output.logprobs[0].logprob))
                self.cached_tokens[output.request_id] = output.cached_tokens
        return torch.tensor(list(made.values()))

    def _tower(self, image):
        self.towers_run += 1
        values = torch.arange(image.rows * image.columns * HIDDEN, device=DEVICE).view(-1, HIDDEN)
        return (values * 1.7 + zlib.crc32(image.digest) % 100).sin()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def expected():
    """Each alone, with its prompt in one step."""
    rig = Rig()
    rig.scheduler = Scheduler(rig.limits, reuses_pages=False)
    return torch.cat([rig.run(request) for request in REQUESTS])


@pytest.mark.parametrize("step_tokens", [1, 5, LENGTH])
def test_chunks_change_nothing_and_each_image_meets_the_tower_once(step_tokens, expected):
    rig = Rig(step_tokens=step_tokens)
    assert_same(rig.run(*REQUESTS), expected)
    assert rig.towers_run == 3


@pytest.mark.parametrize("states", [2, 8])
def test_a_snapshot_within_an_image_is_resumed(states, expected):
    rig = Rig(seqs=1, states=states)
    rig.run(REQUESTS[0])
    for _ in range(2):
        assert_same(rig.run(REQUESTS[0]), expected[:1])
    assert (rig.cached_tokens[0], rig.towers_run) == (16, 4)


def test_a_request_goes_on_the_same_after_a_restart(expected):
    resumed = replace(REQUESTS[0], output=[int(expected[0, 0, 0])])
    assert_same(Rig().run(resumed), expected[:1, 1:])


def test_an_abort_within_an_image_leaves_nothing_to_the_slots_next_request(expected):
    rig = Rig(step_tokens=4)
    rig.scheduler.add(REQUESTS[0])
    rig.scheduler.complete(rig.runner.collect(rig.runner.launch(rig.scheduler.plan())))
    rig.scheduler.abort(0)
    assert_same(rig.run(REQUESTS[1]), expected[1:2])


@pytest.mark.parametrize("cache_dtype, value_bytes", [("auto", 4), ("fp8", 1)])
def test_sizing_counts_what_is_allocated(cache_dtype, value_bytes):
    rig = Rig(cache_dtype=cache_dtype)
    (_, cell_bytes), (_, page_bytes) = rig.runner.pools.page_bytes
    delta_net, attention = rig.decoder.caching
    assert page_bytes == 16 * 2 * 32 * value_bytes
    assert attention._cache.keys.nbytes + attention._cache.values.nbytes == 16 * page_bytes
    assert sum(tensor.nbytes for tensor in delta_net._state) == 8 * cell_bytes


@runs_kernel
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_padded_graph_changes_nothing_and_no_step_waits_for_the_device(expected, monkeypatch):
    replays = []
    with able_to_capture(monkeypatch) as launching:
        rig = Rig(TRITON, step_tokens=13)
        buckets = {Bucket(4, 4, 0, 4), Bucket(13, 4, 3, 4)}
        for bucket in buckets:
            rig.runner.capture(bucket)
        replay = rig.runner.graphs.replay
        rig.runner.graphs.replay = lambda *step: replays.append(step[0]) or replay(*step)
        assert_same(rig.run(*REQUESTS, launching=launching), expected)
    assert set(replays) == buckets
