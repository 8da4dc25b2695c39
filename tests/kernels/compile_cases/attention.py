import numpy as np
import torch

from inspan.kernels.norm import Norm
from inspan.kernels.paged_cache import AttentionLayout, LayerCache, Rows
from inspan.kernels.rope import Rope
from inspan.kernels.suite import TRITON
from tests.kernels.compile_cases import ints


def launch_attention(head_size, dtype, qk_norm=False, window=0):
    cache = LayerCache(*torch.empty(2, 4, 8, 16, head_size, dtype=dtype))
    norm = Norm(torch.empty(head_size, dtype=dtype), 1e-6, window > 0) if qk_norm else None
    rope = Rope(torch.empty(4, head_size), norm, norm, torch.empty(4) if window else None)
    qkv = torch.empty(4, (32 + 2 * 8) * head_size, dtype=dtype)
    queries = TRITON.rope_and_cache(qkv, ints(4), ints(4), rope, cache)
    rows = Rows(*np.zeros((3, 0), np.int32))
    layout = AttentionLayout(rows, ints(4, 512), ints(4, 5), ints(2, 3), ints(4, 4), window)
    TRITON.attention(queries, cache, layout)


# The widest head in each line of the tile tables takes the most shared memory.
CASES = {
    "head 128, bfloat16": lambda: launch_attention(128, torch.bfloat16),
    "head 256, window": lambda: launch_attention(256, torch.bfloat16, qk_norm=True, window=1024),
    "head 256, bfloat16": lambda: launch_attention(256, torch.bfloat16, qk_norm=True),
    "head 128, float32": lambda: launch_attention(128, torch.float32),
    "head 256, float32": lambda: launch_attention(256, torch.float32),
}
