"""Latent attention against dense attention in float64, and its cache write."""

import math

import pytest
import torch
from torch import bfloat16, float8_e4m3fn, float8_e5m2, float16, float32

from inspan.kernels.attention.paged_cache import AttentionLayout
from inspan.kernels.latent import attend, store
from inspan.kernels.norm import Norm
from inspan.kernels.suite import REFERENCE, TRITON
from tests.kernels.steps import make_step
from tests.kernels.support import DEVICE, assert_close, cases, gpu_only, ints, normal, runs_kernel

# (slot, start, count). Three rows decode: one is cut into pieces, and one has drafts.
ROWS = [(2, 0, 1), (0, 150, 1), (4, 30, 3), (1, 0, 2), (3, 40, 35)]
PAGE, PAGES = 16, 10


def layout_of(step):
    table = ints(torch.randperm(len(ROWS) * PAGES)).view(-1, PAGES)
    return AttentionLayout(step.rows, table, REFERENCE.map_slots(step, table, PAGE), step.positions)


def unwritten(size, dtype):
    return torch.full((len(ROWS) * PAGES, PAGE, size), math.nan, dtype=dtype, device=DEVICE)


@runs_kernel
@cases(
    "heads, latent, rotary, dtype, fp8, holds_queries",
    [
        (3, 80, 8, float32, None, False),
        (18, 32, 16, float16, float8_e4m3fn, True),
        gpu_only(16, 512, 64, bfloat16, None, False),
        gpu_only(20, 512, 64, bfloat16, float8_e5m2, False),
    ],
)
def test_attention(heads, latent, rotary, dtype, fp8, holds_queries, monkeypatch):
    if holds_queries:  # as on Hopper
        monkeypatch.setattr(attend, "tile_for", lambda *_: attend.Tile(32, 64, 0, 256, 5))
    step = make_step(ROWS, DEVICE, padding=1, decoding=3)
    layout, size, tokens = layout_of(step), latent + rotary, len(step.tokens)
    absorbed = normal(heads, tokens, latent, dtype=dtype).transpose(0, 1)
    turned, scale = normal(tokens, heads, rotary, dtype=dtype), 2 / math.sqrt(size)
    queries = torch.cat([absorbed, turned], 2).double()
    cache, expected = unwritten(size, dtype), []
    for slot, start, count in ROWS:
        keys = normal(start + count, size, dtype=dtype).to(fp8 or dtype).to(dtype)
        positions = torch.arange(len(keys), device=DEVICE)
        cache[layout.page_table[slot, positions // PAGE], positions % PAGE] = keys
        for position in range(start, start + count):
            seen = keys[: position + 1].double()
            weights = (queries[len(expected)] @ seen.T * scale).softmax(1)
            expected.append(weights @ seen[:, :latent])
    layout.work_lists = TRITON.plan_latents(step, heads, dtype, 2)
    assert layout.work_lists.merges[0, 2] > 1
    cache, expected = cache.to(fp8 or dtype), torch.stack(expected)
    out = attend.latent_attention(absorbed, turned, cache, layout, scale)
    assert_close(out[: len(expected)], expected)
    out = attend.reference(absorbed.double(), turned.double(), cache, layout, scale)
    torch.testing.assert_close(out[: len(expected)], expected)


@runs_kernel
@pytest.mark.parametrize("interleaved, fp8", [(False, None), (True, float8_e4m3fn)])
def test_storing(interleaved, fp8):
    step = make_step([(2, 0, 1), (0, 150, 1), (4, 30, 3)], DEVICE, padding=1)
    layout, down = layout_of(step), normal(len(step.tokens), 3 * 20 + 60)
    queries, keys = down[:, :60].view(-1, 3, 20)[..., 8:], down[:, 60:]
    rope = store.LatentRope(normal(PAGE * PAGES, 12), interleaved, Norm(normal(48), 1e-2))
    ours, theirs = (unwritten(60, float32).to(fp8 or float32) for _ in range(2))
    assert_close(
        store.store_latents(queries, keys, layout, rope, ours),
        store.reference(queries, keys, layout, rope, theirs),
    )
    torch.testing.assert_close(ours.float(), theirs.float(), equal_nan=True)
    assert ours.float().isfinite().sum() == 5 * 60
