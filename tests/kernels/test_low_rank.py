import numpy as np
import pytest
import torch

from inspan.kernels.linear import activation as activations
from inspan.kernels.linear import low_rank
from inspan.kernels.linear.low_rank import AdapterTiles, LowRank, held_rank, sort_into_tiles
from tests.kernels.support import assert_close, cases, gpu_only, ints, normal, runs_kernel

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def test_every_token_is_in_one_tile_of_its_own_adapter():
    random = np.random.default_rng(0)
    for _ in range(200):
        ranks = random.integers(1, 64, random.integers(1, 9), np.int32)
        slots = random.integers(-1, len(ranks), random.integers(1, 400), np.int32)
        table = sort_into_tiles(slots, ranks)
        assert table.shape == sort_into_tiles(np.full_like(slots, -1), ranks).shape
        rows, columns = np.nonzero(table[:, 2:] >= 0)
        tokens = table[rows, columns + 2]
        assert sorted(tokens) == list(range(len(slots)))
        assert (np.where(table[rows, 1], table[rows, 0], -1) == slots[tokens]).all()
        assert (table[rows, 1] == np.r_[ranks, 0][slots[tokens]]).all()


def factors_of(ranks, sizes, columns, dtype):
    held, outputs = held_rank(max(ranks)), sum(sizes)
    a = normal(len(ranks), len(sizes), held, columns, dtype=dtype, scale=columns**-0.5)
    b = normal(len(ranks), outputs, held, dtype=dtype, scale=held**-0.5)
    for slot, rank in enumerate(ranks):
        a[slot, :, rank:] = b[slot, :, rank:] = 0
    return LowRank(a, b, sizes)


def one_at_a_time(x, out, factors, slots):
    a, b, out = factors.a.double(), factors.b.double(), out.double()
    for slot in set(slots.tolist()) - {-1}:
        own = torch.from_numpy(slots == slot).to(x.device)
        parts = zip(a[slot], b[slot].split(factors.sizes), strict=True)
        out[own] += x[own].double() @ torch.cat([up @ down for down, up in parts]).T
    return out


@runs_kernel
@pytest.mark.parametrize("add", [low_rank.reference, low_rank.add_low_rank])
@cases(
    "tokens, ranks, sizes, columns, gated, function, dtype",
    [
        (1, [4], (40,), 24, False, None, F32),
        (21, [16, 3], (136, 0, 128, 7), 300, False, None, F32),
        (9, [40, 8], (130, 130), 64, True, "silu", F32),
        (5, [8], (72,), 600, False, "gelu_tanh", F16),
        (260, [8], (24,), 330, False, None, F32),
        gpu_only(1, [16], (4096, 1024, 1024), 4096, False, None, BF16),
        gpu_only(64, [16] * 8, (14336, 14336), 4096, True, "silu", BF16),
        gpu_only(64, [64, 8, 33], (4096,), 28672, False, None, BF16),
        gpu_only(700, [16, 7], (2048, 2048, 4096, 4096, 32, 32), 2560, False, None, BF16),
        gpu_only(3000, [128, 16], (1000, 1000), 4096, True, "gelu_tanh", F16),
    ],
)
def test_each_token_gains_its_own_adapters_product(
    add, tokens, ranks, sizes, columns, gated, function, dtype
):
    factors = factors_of(ranks, sizes, columns, dtype)
    slots = np.random.default_rng(1).integers(-1, len(ranks), tokens, np.int32)
    slots[0] = 0
    tiles = AdapterTiles(ints(sort_into_tiles(slots, np.array(ranks, np.int32))))
    x, out = (
        normal(tokens, columns, dtype=dtype, scale=0.5),
        normal(tokens, sum(sizes), dtype=dtype),
    )
    expected = one_at_a_time(x, out.mul_(0.5), factors, slots)
    if function:
        expected = activations.reference(expected, function, gated)
    assert_close(add(x, out, factors, tiles, gated, function), expected)


@runs_kernel
@pytest.mark.parametrize("add", [low_rank.reference, low_rank.add_low_rank])
def test_a_product_in_parts_gains_it_once(add):
    factors, slots = factors_of([8], (48,), 32, F16), np.array([0, -1, 0], np.int32)
    tiles = AdapterTiles(ints(sort_into_tiles(slots, np.array([8], np.int32))))
    x, parts = normal(3, 32, dtype=F16), normal(2, 3, 48)
    expected = one_at_a_time(x, parts.sum(0), factors, slots)
    assert_close(add(x, parts, factors, tiles).sum(0).half(), expected)
