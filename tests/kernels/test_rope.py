import pytest
import torch
from torch import bfloat16, float16, float32

from inspan.core.model.spec import RopeSpec
from inspan.kernels.attention import rope
from inspan.kernels.attention.paged_cache import LayerCache
from inspan.kernels.attention.rope import Rope
from inspan.kernels.norm import Norm
from inspan.model.rotary import rotary_table
from tests.kernels.rope_cases import assert_turns_as_qwen3_5_does
from tests.kernels.support import DEVICE, assert_close, cases, gpu_only, ints, normal, runs_kernel


@runs_kernel
@cases(
    "heads, kv_heads, head_size, page_size, dtype, normed",
    [
        (1, 1, 16, 1, float32, False),
        (9, 3, 64, 16, float32, True),
        (7, 1, 80, 32, float32, True),
        (40, 1, 96, 16, float16, False),
        (4, 4, 256, 16, float16, True),
        gpu_only(32, 8, 128, 16, bfloat16, False),
        gpu_only(32, 8, 128, 16, bfloat16, True),
    ],
)
def test_kernel_matches_reference(heads, kv_heads, head_size, page_size, dtype, normed):
    positions = ints([0, 1, 2, 999, 500, 0, 0])
    slot_mapping = ints([3 * page_size, 8 * page_size - 1, 1, page_size + 1, 5 * page_size, -1, -1])
    norms = [Norm(normal(head_size, dtype=dtype), 0.1) if normed else None for _ in range(2)]
    rotation = Rope(rotary_table(RopeSpec(1e4), head_size, 1000, DEVICE), *norms)
    qkv = normal(len(slot_mapping), (heads + 2 * kv_heads) * head_size, dtype=dtype)
    # Comparing all of the cache shows stray writes too, such as those of padding.
    cache = normal(2, 8, kv_heads, page_size, head_size, dtype=dtype)
    expected_cache = cache.to(float32, copy=True)

    expected = rope.reference(
        qkv.to(float32, copy=True), positions, slot_mapping, rotation, LayerCache(*expected_cache)
    )
    actual = rope.rope_and_cache(qkv, positions, slot_mapping, rotation, LayerCache(*cache))
    assert_close(actual, expected)
    assert_close(cache, expected_cache)


@runs_kernel
@pytest.mark.parametrize("implementation", [rope.reference, rope.rope_and_cache])
@cases("head_size, dtype", [(80, float32), (256, float32), gpu_only(256, float16)])
def test_a_part_of_each_head_along_three_axes(implementation, head_size, dtype):
    assert_turns_as_qwen3_5_does(implementation, head_size, dtype, DEVICE)


def test_reference_multiplies_pairs_by_unit_complex_numbers():
    qkv, angles, gains = normal(2, 4, 8), normal(5, 4), normal(2, 8)
    positions = ints([4, 1])
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    cache = LayerCache(*torch.zeros(2, 3, 1, 4, 8, device=DEVICE))

    def turned(x, gain):
        pairs = torch.complex(*torch.nn.functional.rms_norm(x, [8], gain, 0.1).chunk(2, dim=-1))
        pairs *= torch.exp(1j * angles[positions, None])
        return torch.cat([pairs.real, pairs.imag], dim=-1)

    rotation = Rope(table, Norm(gains[0], 0.1), Norm(gains[1], 0.1))
    queries = rope.reference(qkv.flatten(1).clone(), positions, ints([9, -1]), rotation, cache)
    assert_close(queries, turned(qkv[:, :2], gains[0]))
    assert_close(cache.keys[2, :, 1], turned(qkv[:, 2:3], gains[1])[0])
    assert torch.equal(cache.values[2, :, 1], qkv[0, 3:])
    assert cache.keys.count_nonzero() == cache.values.count_nonzero() == 8
