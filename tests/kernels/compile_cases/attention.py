from functools import partial

import torch
from torch import bfloat16, float8_e4m3fn, float8_e5m2, float32

from inspan.kernels.attention.image_attention import image_attention
from inspan.kernels.attention.paged_cache import AttentionLayout, HeadExtras, LayerCache
from inspan.kernels.attention.rope import Rope, split_heads
from inspan.kernels.norm import Norm
from inspan.kernels.suite import TRITON
from tests.kernels.compile_cases import halves, ints
from tests.kernels.steps import make_step


def launch_attention(head_size, dtype, like="llama", fp8=None, pages=4, drafts=0):
    is_gemma, is_qwen, is_gpt_oss = (like == name for name in ("gemma", "qwen3.5", "gpt-oss"))
    cache = LayerCache(*torch.empty(2, pages, 8, 16, head_size, dtype=fp8 or dtype, device="meta"))
    norm = Norm(torch.empty(head_size, dtype=dtype), 1e-6, True) if is_gemma or is_qwen else None
    rope = Rope(torch.empty(4, head_size), norm, norm, torch.empty(4) if is_gemma else None)
    if like == "gemma4":
        norm = Norm(torch.empty(head_size, dtype=dtype), 1e-6)
        rope = Rope(rope.table, norm, norm, torch.empty(4), norms_values=True)
        only_queries = rope._replace(queries_only=True), cache
        TRITON.rope_and_cache(halves(4, 8 * head_size).to(dtype), ints(4), ints(4), *only_queries)
    if is_qwen:
        rope = rope._replace(table=torch.empty(4, 64), axes=ints(32), gated=True)
    qkv = torch.empty(4, (32 * (1 + is_qwen) + 2 * 8) * head_size, dtype=dtype)
    queries = TRITON.rope_and_cache(qkv, ints(4, 3) if is_qwen else ints(4), ints(4), rope, cache)

    step = make_step([(0, 9, 1), (1, 0, 3)])
    layout = AttentionLayout(step.rows, ints(4, 512), None, None)
    layout.work_lists = TRITON.plan_attention(step, cache, dtype, 1024 * is_gemma, 64, 32, drafts)
    if is_gemma:
        layout.window, layout.visible_ends = 1024, ints(4)
    extras = HeadExtras(split_heads(qkv, rope, cache)[1], torch.empty(32) if is_gpt_oss else None)
    TRITON.attention(queries, cache, layout, extras._replace(cap=50.0 * is_gemma))


def launch_lone_token(head_size):
    cache = LayerCache(*torch.empty(2, 1 << 17, 8, 16, head_size, dtype=bfloat16, device="meta"))
    norm, step = Norm(halves(head_size), 1e-6, True), make_step([(0, 9, 1)])
    rope = Rope(torch.empty(4, 64), norm, norm, axes=ints(32), gated=True)
    layout = AttentionLayout(step.rows, ints(4, 512), ints(1), None)
    layout.work_lists = TRITON.plan_attention(step, cache, bfloat16, 0, 64, 32, 3)
    qkv = halves(1, (2 * 32 + 2 * 8) * head_size)
    extras = HeadExtras(split_heads(qkv, rope, cache)[1])
    TRITON.rope_and_attend(qkv, ints(1, 3), rope, cache, layout, extras)


# The widest head in each line of the tile tables takes the most shared memory.
CASES = {
    "head 128, over 2 GiB": partial(launch_attention, 128, bfloat16, pages=1 << 17),
    "head 256, Gemma, over 2 GiB": partial(launch_attention, 256, bfloat16, "gemma", pages=1 << 17),
    "drafts, Gemma, over 2 GiB": partial(
        launch_attention, 256, bfloat16, "gemma", pages=1 << 17, drafts=3
    ),
    "lone token, over 2 GiB": partial(launch_lone_token, 256),
    "head 512, Gemma 4, over 2 GiB": partial(
        launch_attention, 512, bfloat16, "gemma4", pages=1 << 17
    ),
    "head 128, float32": partial(launch_attention, 128, float32),
    "head 256, float32": partial(launch_attention, 256, float32),
    "sinks, fp8 e4m3": partial(launch_attention, 128, bfloat16, "gpt-oss", float8_e4m3fn),
    "Qwen3.5, fp8 e5m2": partial(launch_attention, 256, bfloat16, "qwen3.5", float8_e5m2),
    "an image": lambda: image_attention(*halves(4096, 48, 72).chunk(3, 1)),
}
