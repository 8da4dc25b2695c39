"""Steps of attention over a paged cache, with what plain attention makes of them."""

import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import float8_e4m3fn, float8_e5m2

from inspan.kernels.attention import paged, prefill_attention
from inspan.kernels.attention.paged_cache import AttentionLayout, HeadExtras, LayerCache, WorkLists
from inspan.kernels.attention.pieces import plan_pieces
from inspan.kernels.step import cut_rows
from inspan.kernels.toolchain import ceil_div
from tests.kernels.steps import make_step
from tests.kernels.support import DEVICE, assert_close, ints, normal


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    page_size: int
    dtype: torch.dtype

    def __str__(self):
        return "-".join(map(str, self)).replace("torch.", "")


def dense_attention(queries, keys, values, window, ends, sinks, cap):
    """The queries are those of the context's last tokens."""
    count, heads, head_size = queries.shape
    hidden = torch.arange(len(keys), device=DEVICE) >= ends[:, None]
    if window:
        hidden |= torch.ones_like(hidden).tril_(len(keys) - count - window)
    out = []
    for head in range(heads):
        kv_head = head * keys.shape[1] // heads
        scores = queries[:, head].double() @ keys[:, kv_head].double().T / math.sqrt(head_size)
        scores = cap * (scores / cap).tanh() if cap else scores
        scores.masked_fill_(hidden, -math.inf)
        sink = scores.new_full((count, 1), -math.inf if sinks is None else sinks[head].item())
        out.append(torch.cat([scores, sink], 1).softmax(1)[:, :-1] @ values[:, kv_head].double())
    return torch.stack(out, dim=1)


class Step:
    """Random contexts on shuffled pages. Whatever a kernel has no business reading holds NaN."""

    def __init__(
        self, shape, starts_and_counts, padding=0, sharpness=3.0, window=0,
        *, gated=False, sinks=False, cap=0.0, images=(), fp8=None,
    ):  # fmt: skip
        """`images` are spans of positions whose tokens see each other, in rows that hold them."""
        heads, kv_heads, head_size, page_size, dtype = shape
        starts, counts = np.array(starts_and_counts, np.int32).T
        slots = (torch.randperm(len(starts)) + 1).int().numpy()
        self.rows = np.stack([slots, starts, counts], axis=1).tolist()
        self.padding, self.window = padding, window
        # Queries are a slice of the QKV product. Sharp scores keep long averages far from zero.
        width = heads * (1 + gated)
        qkv = normal(counts.sum() + padding, width + 2, head_size, dtype=dtype, scale=sharpness)
        self.queries = qkv[:, : width : 1 + gated]
        gates = qkv[:, 1:width:2] if gated else None
        self.extras = HeadExtras(gates, normal(heads, scale=2.0) + 6 if sinks else None, cap)
        scales = (0.7, 0.3) if fp8 else (1.0, 1.0)

        needs = [ceil_div(int(length), page_size) for length in starts + counts]
        grants = ints(torch.randperm(sum(needs)) + 1).split(needs)  # page 0 stays unwritten
        self.table = ints(np.zeros((len(slots) + 1, max(needs))))
        cells = (2, sum(needs) + 1, kv_heads, page_size, head_size)
        stored = torch.full(cells, math.nan, dtype=dtype, device=DEVICE)
        expected, all_ends = [], []
        row_queries = self.queries[: counts.sum()].split(counts.tolist())
        for slot, start, queries, pages in zip(slots, starts, row_queries, grants, strict=True):
            self.table[slot, : len(pages)] = pages
            context = normal(2, start + len(queries), kv_heads, head_size, dtype=dtype)
            first = max(start + 1 - window, 0) if window else 0
            positions = torch.arange(first, context.shape[1], device=DEVICE)
            context = context.to(fp8 or dtype).to(dtype)
            for part, content in zip(stored, context, strict=True):
                part[pages[positions // page_size], :, positions % page_size] = content[first:]
            ends = torch.arange(start, context.shape[1], device=DEVICE) + 1
            for begin, end in images:
                if start <= begin and end <= context.shape[1]:
                    ends[begin - start : end - start] = end
            keys, values = context[0].double() * scales[0], context[1].double() * scales[1]
            expected.append(dense_attention(queries, keys, values, window, ends, *self.extras[1:]))
            all_ends.append(ends)
        self.cache = LayerCache(*stored.to(fp8 or dtype), *scales)
        self.ends = ints(torch.cat(all_ends)) if images else None
        self.expected = torch.cat(expected)
        if gated:
            self.expected *= gates[: len(self.expected)].double().sigmoid()

    def assert_kernels_agree(self, budget=8, decoding=None):
        step = make_step(self.rows, DEVICE, self.padding, decoding)
        dtypes = self.queries.dtype, self.cache.keys.dtype
        tile = prefill_attention.tile_queries(self.queries.shape[2], *dtypes)
        layout = self._layout(step)
        layout.work_lists = WorkLists(
            *plan_pieces(step.decoding_slots, step.positions, budget, self.window),
            cut_rows(step.prompts, tile, len(step.tokens)),
        )
        out = paged.paged_attention(self.queries, self.cache, layout, self.extras)
        assert_close(out[: len(self.expected)], self.expected)

    def assert_agrees(self, attend):
        """For implementations that take no work lists."""
        layout = self._layout(make_step(self.rows, DEVICE))
        assert_close(attend(self.queries, self.cache, layout, self.extras), self.expected)

    def _layout(self, step):
        return AttentionLayout(step.rows, self.table, None, None, self.window, self.ends)


# The second row is cut into pieces. Images cross tiles and outgrow the window.
OPTION_ROWS = [(0, 1), (150, 1), (31, 1), (0, 19), (70, 75)]
IMAGES = [(0, 6), (9, 19), (72, 141)]
OPTIONS = {
    "gates": {"gated": True},
    "sinks": {"sinks": True},
    "a cap": {"cap": 4.0, "sinks": True, "window": 100, "fp8": float8_e4m3fn},
    "images": {"images": IMAGES},
    "images past a window": {"images": IMAGES, "window": 40},
    "e4m3": {"fp8": float8_e4m3fn},
    "all": {"gated": True, "sinks": True, "images": IMAGES, "window": 100, "fp8": float8_e5m2},
}
every_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
