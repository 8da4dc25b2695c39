from functools import partial

import torch
from torch import bfloat16, float32

from inspan.core.model.spec import IndexerSpec
from inspan.kernels.attention.paged_cache import AttentionLayout, HeadExtras, LayerCache
from inspan.kernels.indexed.layout import IndexedLayout, tokens_apart
from inspan.kernels.indexed.store import IndexCache, IndexRope
from inspan.kernels.norm import Norm
from inspan.kernels.suite import TRITON
from tests.kernels.compile_cases import halves, ints
from tests.kernels.steps import make_step

PAGES = 1 << 20


def selected(spec, dtype, plan):
    step = make_step([(0, 9, 1), (1, 0, 7)])
    apart, gain = tokens_apart(step, spec), torch.empty(spec.size, dtype=dtype)
    own = AttentionLayout(step.rows, ints(4, 512), ints(8), ints(8))
    layout = IndexedLayout.of(own, step, apart, plan(apart))
    cache = IndexCache(torch.empty(PAGES, 16, spec.size, dtype=dtype, device="meta"))
    rope = IndexRope(torch.empty(4, 64), False, Norm(gain, 1e-6, bias=gain))
    weights = torch.empty(8, spec.heads, dtype=dtype)
    if spec.group > 1:
        norm, weights = Norm(gain, 1e-6, True), None
        rope = IndexRope(rope.table, False, norm, norm, ints(32), spec.group)
        cache = cache._replace(positions=ints(4, 16, 3))
    queries = torch.empty(8, spec.heads, spec.size, dtype=dtype)
    queries = TRITON.store_index(queries, queries[:, 0], layout, rope, cache)
    return layout.over(TRITON.select_keys(queries, weights, cache.keys, layout, spec))


def launch_over_latents():
    plan = partial(TRITON.plan_latents, heads=16, dtype=bfloat16, processors=64)
    layout = selected(IndexerSpec(64, 128, 2048), bfloat16, plan)
    TRITON.latent_attention(
        halves(8, 16, 512), halves(8, 16, 64), halves(PAGES * 16, 1, 576), layout, 0.1
    )


def launch_over_heads():
    cache = LayerCache(*(halves(PAGES * 16, 2, 1, 256) for _ in range(2)))
    plan = partial(TRITON.plan_attention, cache=cache, dtype=bfloat16, window=0, processors=64)
    layout = selected(IndexerSpec(4, 128, 2048, 4), bfloat16, plan)
    TRITON.attention(halves(8, 24, 256), cache, layout, HeadExtras(halves(8, 24, 256)))


CASES = {
    "DeepSeek V3.2, over 2 GiB": launch_over_latents,
    "Qwen3.8-Flash-Next, over 2 GiB": launch_over_heads,
    "float32": partial(selected, IndexerSpec(64, 128, 2048), float32, lambda _: None),
}
