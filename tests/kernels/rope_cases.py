"""RoPE along three axes, against transformers, for every suite of kernels."""

import pytest
import torch

from inspan.core.model.spec import AttentionSpec, RopeSpec
from inspan.kernels.attention import rope
from inspan.kernels.attention.paged_cache import LayerCache
from inspan.kernels.attention.rope import Rope
from inspan.kernels.norm import Norm
from inspan.model.rotary import position_tables
from tests.kernels.support import assert_close


def assert_turns_as_qwen3_5_does(rope_and_cache, head_size, dtype, place):
    """A quarter of each head along three axes, with a gate after every query."""
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    sections = (head_size // 8 - 3, 2, 1) if head_size < 256 else (11, 11, 10)
    spec = RopeSpec(100.0, share=0.25, axis_pairs=sections)
    parameters = {"rope_theta": 100.0, "partial_rotary_factor": 0.25, "mrope_section": sections}
    config = qwen.Qwen3_5TextConfig(
        head_dim=head_size, rope_parameters={"rope_type": "default", **parameters}
    )
    positions = torch.randint(30, (5, 3), dtype=torch.int32)
    qkv, gains = torch.randn(5, 10, head_size).to(dtype), torch.randn(2, head_size).to(dtype)
    turned = [
        torch.nn.functional.rms_norm(x.float(), [head_size], 1 + gain.float(), 0.1)[None]
        for x, gain in zip((qkv[:, :6:2], qkv[:, 6:8]), gains, strict=True)
    ]
    angles = qwen.Qwen3_5TextRotaryEmbedding(config)(turned[0], positions.T[:, None])
    queries, keys = qwen.apply_rotary_pos_emb(*turned, *angles, unsqueeze_dim=2)

    tables = position_tables(AttentionSpec(3, 2, head_size, spec), 30, place)
    norms = (Norm(gain, 0.1, True) for gain in gains.to(place))
    rotation = Rope(tables.angles, *norms, axes=tables.axes, gated=True)
    cache = LayerCache(*torch.zeros(2, 5, 2, 1, head_size, dtype=dtype, device=place))
    given = qkv.flatten(1).to(place, copy=True)
    places = torch.arange(5, dtype=torch.int32, device=place)
    actual = rope_and_cache(given, positions.to(place), places, rotation, cache)
    assert_close(actual.cpu(), queries[0])
    assert_close(cache.keys[:, :, 0].cpu(), keys[0])
    assert torch.equal(cache.values[:, :, 0].cpu(), qkv[:, 8:])
    assert torch.equal(rope.split_heads(given, rotation, cache)[1].cpu(), qkv[:, 1:6:2])
