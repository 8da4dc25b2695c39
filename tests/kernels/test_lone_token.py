"""One launch that turns, caches and attends for a lone token, against the two references."""

import math

import torch
from torch import bfloat16, float16, float32

from inspan.core.model.spec import RopeSpec
from inspan.kernels.attention import paged, rope
from inspan.kernels.attention.paged_cache import AttentionLayout, HeadExtras, LayerCache
from inspan.kernels.attention.rope import Rope
from inspan.kernels.norm import Norm
from inspan.model.rotary import rotary_table
from tests.kernels.steps import make_step
from tests.kernels.support import DEVICE, assert_close, cases, gpu_only, ints, normal, runs_kernel


@runs_kernel
@cases(
    "heads, kv_heads, size, dtype, like, positions",
    [
        (6, 2, 24, float32, "llama", [0, 63, 64, 200]),
        (20, 1, 32, float16, "qwen3.5", [130]),
        (2, 1, 32, float32, "gemma4", [3, 170]),
        (4, 2, 16, float32, "gpt-oss", [5, 170]),
        gpu_only(32, 8, 128, bfloat16, "llama", [0, 1, 63, 64, 65, 700, 9000]),
        gpu_only(16, 8, 128, bfloat16, "gemma4", [0, 64, 700, 9000]),
        gpu_only(24, 4, 256, bfloat16, "qwen3.5", [0, 128, 9000]),
        gpu_only(16, 2, 512, bfloat16, "gemma4", [0, 128, 9000]),
        gpu_only(64, 8, 64, bfloat16, "gpt-oss", [0, 128, 9000]),
    ],
)
def test_it_matches_the_references(heads, kv_heads, size, dtype, like, positions):
    is_qwen, is_gemma, is_oss = (like == name for name in ("qwen3.5", "gemma4", "gpt-oss"))
    norms = [Norm(normal(size, dtype=dtype), 0.1, is_qwen) for _ in range(2)]
    table = rotary_table(RopeSpec(1e4), size // (4 if is_qwen else 1), 9001, DEVICE)
    turn = Rope(table, *(norms if is_qwen or is_gemma else [None] * 2), gated=is_qwen)
    if is_gemma:
        turn = turn._replace(query_scales=normal(9001).abs(), norms_values=True)
    sinks, window = (normal(heads) + 3, 100) if is_oss else (None, 0)
    for position in positions:
        pages = ints(torch.randperm(position // 16 + 1)[None])
        page, offset = int(pages[0, -1]), position % 16
        cache = normal(2, pages.numel(), kv_heads, 16, size, dtype=dtype)
        cache[:, page, :, offset:] = math.nan
        qkv = normal(1, (heads * (1 + is_qwen) + 2 * kv_heads) * size, dtype=dtype)
        step = make_step([(0, position, 1)], DEVICE)
        layout = AttentionLayout(step.rows, pages, ints([page * 16 + offset]), None, window)
        layout.work_lists = paged.plan_attention(
            step, LayerCache(*cache), dtype, window, 8, heads, 3
        )
        extras = HeadExtras(rope.split_heads(qkv, turn, LayerCache(*cache))[1], sinks)

        written = LayerCache(*cache.clone())
        queries = rope.reference(qkv.clone(), step.positions, layout.slot_mapping, turn, written)
        wide = LayerCache(written.keys.float(), written.values.float())
        expected = paged.reference(queries.float(), wide, layout, extras)
        found = paged.rope_and_attend(qkv, step.positions, turn, LayerCache(*cache), layout, extras)
        assert_close(found, expected)
        assert_close(cache.nan_to_num(), torch.stack(wide[:2]).nan_to_num())
