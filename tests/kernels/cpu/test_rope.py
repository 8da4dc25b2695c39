import math

import pytest
import torch

from inspan.core.model.spec import RopeSpec
from inspan.kernels.attention import rope
from inspan.kernels.attention.paged_cache import LayerCache
from inspan.kernels.attention.rope import Rope
from inspan.kernels.norm import Norm
from inspan.model.rotary import rotary_table
from tests.kernels.cpu.support import assert_close, every_dtype, fenced, fences_stand, ints
from tests.kernels.fp8_cases import assert_reads_every_code, assert_writes_as_pytorch, every_format
from tests.kernels.rope_cases import assert_turns_as_qwen3_5_does

CPU = torch.device("cpu")


@every_dtype
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    "heads, kv_heads, head_size, page_size",
    [(1, 1, 2, 1), (9, 3, 64, 16), (7, 1, 80, 32), (2, 2, 22, 4), (4, 4, 256, 16)],
)
def test_matches_the_reference(kernels, dtype, normed, heads, kv_heads, head_size, page_size):
    positions = ints([0, 1, 2, 999, 500, 0, 0, 7, 8])
    slot_mapping = ints([3, 8, 1, 2, 5, 0, 0, 6, 4]) * page_size - 1  # two are padding
    norms = [Norm(fenced(head_size, dtype=dtype), 0.1) if normed else None for _ in range(2)]
    rotation = Rope(rotary_table(RopeSpec(1e4), head_size, 1000, CPU), *norms)
    qkv = fenced(len(slot_mapping), (heads + 2 * kv_heads) * head_size)
    cache = fenced(2, 8, kv_heads, page_size, head_size, dtype=dtype).fill_(math.nan)
    expected_cache = cache.clone()

    expected = rope.reference(
        qkv.clone(), positions, slot_mapping, rotation, LayerCache(*expected_cache)
    )
    actual = kernels.rope_and_cache(qkv, positions, slot_mapping, rotation, LayerCache(*cache))
    assert_close(actual, expected)
    torch.testing.assert_close(cache, expected_cache, equal_nan=True)
    assert fences_stand(cache) and fences_stand(qkv)


@pytest.mark.parametrize("head_size", [80, 256])
def test_a_part_of_each_head_along_three_axes(kernels, head_size):
    assert_turns_as_qwen3_5_does(kernels.rope_and_cache, head_size, torch.float32, CPU)


@every_format
def test_an_fp8_cache_holds_what_pytorch_would(kernels, fp8):
    assert_writes_as_pytorch(kernels, fp8, CPU)
    assert_reads_every_code(kernels, fp8, torch.float32, CPU)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_values_are_rounded_as_pytorch_rounds_them(kernels, dtype):
    upper_bits = torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12  # every tie of both types
    values = torch.cat([upper_bits - 1, upper_bits, upper_bits + 1]).view(torch.float32)
    values = values.view(-1, 256)
    tokens = torch.arange(len(values), dtype=torch.int32)
    cache = LayerCache(*torch.empty(2, len(values), 1, 1, 256, dtype=dtype))
    rotation = Rope(torch.zeros(1, 256), None, None)
    kernels.rope_and_cache(values.repeat(1, 3), tokens * 0, tokens, rotation, cache)
    stored = cache.values.view_as(values)
    torch.testing.assert_close(stored, values.to(dtype), atol=0, rtol=0, equal_nan=True)
