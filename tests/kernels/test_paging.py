"""The cache of experts: its two kernels, and products through it."""

import random

import pytest
import torch
from torch import bfloat16, float16, float32

from inspan.kernels.moe import paging
from inspan.kernels.moe.expert_routing import Routing
from inspan.kernels.moe.experts import Experts
from inspan.kernels.moe.paging import Residence
from inspan.kernels.suite import REFERENCE, TRITON
from inspan.model.offload import experts as caches
from inspan.model.offload.buffers import buffer_bytes, laid_in
from inspan.model.weights import planes_of
from tests.kernels.packings import FORMS, random_packed, with_order
from tests.kernels.support import DEVICE, HAS_GPU, cases, gpu_only, ints, normal, runs_kernel


def counters():
    return torch.zeros(2, dtype=torch.int64, device=DEVICE)


@runs_kernel
@cases("held, slots", [(11, 4), (5, 0), (8, 8), gpu_only(512, 100)])
def test_the_plan_matches_its_reference_and_loses_no_slot(held, slots):
    draw = random.Random(held)
    ours, theirs = ((Residence.of_first(slots, held, DEVICE), counters()) for _ in range(2))
    for _ in range(300 if HAS_GPU else 12):
        pairs = draw.choices(range(-1, held), k=draw.choice([1, 3, 3, 20]))
        chosen = None if draw.random() < 0.15 else ints(pairs)
        before = ours[0].slots.tolist()
        paging.plan(chosen, *ours)
        paging.plan_reference(chosen, *theirs)
        assert [one.tolist() for one in (*ours[0], ours[1])] == [
            one.tolist() for one in (*theirs[0], theirs[1])
        ]
        after, staged, _, (count, *loads) = (one.tolist() for one in ours[0])
        assert sorted(slot for slot in after if slot >= 0) == list(range(slots))
        for expert in range(held) if chosen is None else set(pairs) - {-1}:
            assert (after[expert] >= 0) != (staged[expert] == expert)
            assert (expert in loads[:count]) == (before[expert] < 0)
            assert before[expert] in (-1, after[expert])


def test_the_cache_learns_which_experts_are_popular():
    draw, residence, totals = random.Random(0), Residence.of_first(6, 32, DEVICE), counters()
    for _ in range(200):  # a burst of rare ones must not push them out, as it would by age alone
        chosen = [draw.randrange(28, 32), draw.randrange(28)]
        paging.plan_reference(ints(chosen), residence, totals)
    assert min(residence.slots[28:].tolist()) >= 0 and totals[0] > 195 and totals.sum() == 400


def cached_layers(kernels, layers, slots):
    """The same experts, read through a cache from copies in host memory."""
    sizes = [max(buffer_bytes(layer[part]) for layer in layers) for part in (0, 1)]
    shared, moved = caches.ExpertCaches(kernels, sizes, DEVICE), []
    for layer in layers:
        host = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=HAS_GPU)
        copies = laid_in(host, layer.gate_up), laid_in(host[sizes[0] :], layer.down)
        for copy, matrix in zip(copies, layer, strict=False):
            for target, source in zip(planes_of(copy), planes_of(matrix), strict=True):
                target.copy_(source)
        (cache := shared.add(host, *copies)).resize(slots)
        moved.append(layer._replace(gate_up=copies[0], down=copies[1], cache=cache))
    return moved


def random_layer(name, held, hidden, width, dtype):
    def matrix(rows, columns):
        if name is None:
            return normal(held, rows, columns, dtype=dtype, scale=columns**-0.5)
        packed = random_packed(name, held, rows, columns, device=DEVICE)
        return with_order(packed, columns) if name == "AWQ" else packed

    biases = normal(held, 2 * width, dtype=dtype), normal(held, hidden, dtype=dtype)
    routing = Routing(2, True, 1, held)
    return Experts(matrix(2 * width, hidden), matrix(hidden, width), routing, *biases)


def assert_equal_through_a_cache(kernels, layers, slots, steps, dtype):
    moved, (held, _, hidden) = cached_layers(kernels, layers, slots), layers[0].gate_up.shape
    for tokens in steps:
        x, logits = normal(tokens, hidden, dtype=dtype), normal(len(layers), tokens, held + 1)
        ours, expected = (
            [kernels.mix_experts(x, *one, None, None) for one in zip(logits, own, strict=True)]
            for own in (moved, layers)
        )
        assert all(map(torch.equal, ours, expected)), f"in a step of {tokens} tokens"


@runs_kernel
@cases(
    "names, held, hidden, width, slots, steps, dtype",
    [
        ([None], 4, 9, 5, 1, [1, 3], float16),  # no tensor is aligned
        (["AWQ"], 3, 32, 32, 1, [2], float32),
        gpu_only(["MXFP4"] * 4, 32, 2880, 2880, 9, [1, 1, 4, 600, 1, 4], bfloat16),
        gpu_only([None, "fp8_blocks", None, None], 16, 512, 256, 0, [1, 600], bfloat16),
    ],
)
def test_products_do_not_depend_on_the_cache(
    names, held, hidden, width, slots, steps, dtype, monkeypatch
):
    if not HAS_GPU:
        monkeypatch.setattr(paging, "_PROGRAMS", 2)
        monkeypatch.setattr(paging, "_CHUNK_WORDS", 128)
    layers = [random_layer(name, held, hidden, width, dtype) for name in names]
    assert_equal_through_a_cache(TRITON, layers, slots, steps, dtype)


@pytest.mark.parametrize("slots", [0, 3])
def test_layers_of_every_format_share_one_stage_in_a_long_prompt(slots, monkeypatch):
    monkeypatch.setattr(caches, "_MOST_TOKENS_ON_DEMAND", 4)
    layers = [random_layer(name, 4, 32, 32, float32) for name in FORMS]
    assert_equal_through_a_cache(REFERENCE, layers, slots, [1, 5, 2], float32)
