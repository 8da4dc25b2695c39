from functools import partial

import torch
from torch import bfloat16, float8_e4m3fn, float32

from inspan.kernels.attention.paged_cache import AttentionLayout
from inspan.kernels.latent.store import LatentRope
from inspan.kernels.norm import Norm
from inspan.kernels.suite import TRITON
from tests.kernels.compile_cases import ints
from tests.kernels.steps import make_step


def launch_latent_attention(heads, dtype, fp8=None, pages=4):
    cache = torch.empty(pages, 16, 576, dtype=fp8 or dtype, device="meta")
    step = make_step([(0, 9, 1), (1, 0, 3)])
    layout = AttentionLayout(step.rows, ints(4, 512), ints(4), ints(4))
    layout.work_lists = TRITON.plan_latents(step, heads, dtype, 64)
    rope = LatentRope(torch.empty(4, 64), True, Norm(torch.empty(512, dtype=dtype), 1e-6))
    queries, keys = torch.empty(4, heads, 64, dtype=dtype), torch.empty(4, 576, dtype=dtype)
    rotary = TRITON.store_latents(queries, keys, layout, rope, cache)
    TRITON.latent_attention(torch.empty(4, heads, 512, dtype=dtype), rotary, cache, layout, 0.1)


CASES = {
    "16 heads, over 2 GiB": partial(launch_latent_attention, 16, bfloat16, pages=1 << 17),
    "20 heads, fp8 e4m3": partial(launch_latent_attention, 20, bfloat16, float8_e4m3fn),
    "float32": partial(launch_latent_attention, 16, float32),
}
