"""Ranks choose their kernels by themselves, and must still agree on the stream."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from inspan.core.model.spec import GatedMlpSpec, ModelSpec
from inspan.core.protocol.pools import StepLimits
from inspan.kernels.suite import REFERENCE
from inspan.model.mlp import Mlp
from inspan.model.residual import Residual
from inspan.model.sharding import Shard
from inspan.model.weights import Weights, WeightSource
from inspan.worker.step.handover import Handover

SPEC = ModelSpec("llama", 8, 16, (), 1e-6, False, 8, "float32")
LIKE_C = replace(REFERENCE, fused_rows=sys.maxsize)


class Ramp(WeightSource):
    def fill(self, destination, piece):
        destination.copy_(torch.arange(destination.numel()).view(destination.shape).sin())


class Pair:
    def __init__(self):
        self._barrier, self._parts = threading.Barrier(2, timeout=30), {}

    def all_reduce(self, x):
        self._parts[threading.get_ident()] = x.clone()
        self._barrier.wait()
        total = sum(self._parts.values())
        self._barrier.wait()
        return total


def streams(suites, tokens):
    links = Pair()

    def run(rank):
        weights = Weights(Ramp(), torch.float32, torch.device("cpu"), Shard(rank, 2), layer=0)
        block = Mlp(SPEC, GatedMlpSpec(32), suites[rank], weights)
        stream = Residual(torch.arange(tokens * 16.0).view(-1, 16).cos(), links)
        for _ in range(2):
            block(stream, None)
        return stream.settled()

    with ThreadPoolExecutor(2) as pool:
        return torch.stack(list(pool.map(run, range(2))))


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("suites", [(LIKE_C, REFERENCE), (REFERENCE, LIKE_C)])
def test_a_machine_without_a_compiler_joins_one_that_has_it(suites, tokens):
    torch.testing.assert_close(streams(suites, tokens), streams((REFERENCE, REFERENCE), tokens))


@pytest.mark.parametrize("tokens", [1, 3])
def test_stages_of_unlike_types_hand_on_the_stream_and_a_selections_bits(tokens):
    spec = Mock(stream_width=4, handed_on=lambda size: 4 + 2 * 4 // size)
    limits = StepLimits(8, 1, 8, 1, has_unlike_stages=True)
    stream = torch.arange(tokens * 4.0).view(-1, 4)
    keys = torch.arange(tokens * 2, dtype=torch.int32).view(-1, 2) * 70_001 - 1
    for one, other in itertools.permutations([torch.float32, torch.bfloat16, torch.float16], 2):
        sender, receiver = (
            Handover(spec, limits, Mock(activation_dtype=dtype, torch_device="cpu"))
            for dtype in (one, other)
        )
        sender.put(Residual(stream.to(one), selection=keys).with_selection(2).total)
        receiver.buffer.view(torch.uint8).copy_(sender.buffer.view(torch.uint8))
        (arrived := Residual(receiver.take(tokens))).take_selection(4)
        assert torch.equal(arrived.total, stream.to(other)) and torch.equal(arrived.selection, keys)
