"""The decode and prefill kernels and their reference, each against dense attention in float64."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import bfloat16, float8_e4m3fn, float8_e5m2, float16, float32

from inspan.kernels import attention, decode_attention, prefill_attention
from inspan.kernels.paged_cache import AttentionLayout, HeadExtras, LayerCache, WorkLists
from inspan.kernels.step import cut_rows
from inspan.kernels.toolchain import ceil_div, target
from tests.kernels.steps import make_step
from tests.kernels.support import DEVICE, assert_close, cases, gpu_only, ints, normal, runs_kernel


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    page_size: int
    dtype: torch.dtype

    def __str__(self):
        return "-".join(map(str, self)).replace("torch.", "")


SMALL = Shape(2, 1, 32, 16, float32)
LLAMA_8B = Shape(32, 8, 128, 16, bfloat16)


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
            *decode_attention.plan_pieces(step.decoding_slots, step.positions, budget, self.window),
            cut_rows(step.prompts, tile, len(step.tokens)),
        )
        out = attention.paged_attention(self.queries, self.cache, layout, self.extras)
        assert_close(out[: len(self.expected)], self.expected)

    def assert_agrees(self, attend):
        """For implementations that take no work lists."""
        layout = self._layout(make_step(self.rows, DEVICE))
        assert_close(attend(self.queries, self.cache, layout, self.extras), self.expected)

    def _layout(self, step):
        return AttentionLayout(step.rows, self.table, None, None, self.window, self.ends)


@runs_kernel
@pytest.mark.parametrize(
    "shape",
    [
        Shape(2, 2, 16, 1, float32),
        Shape(9, 3, 64, 16, float32),
        Shape(7, 1, 80, 32, float32),
        Shape(2, 1, 256, 16, float32),
        Shape(40, 1, 32, 16, float16),
        Shape(3, 3, 96, 1, float16),
        Shape(4, 2, 128, 32, float16),
        Shape(2, 1, 256, 64, float16),
        gpu_only(LLAMA_8B),
        gpu_only(Shape(28, 4, 128, 32, bfloat16)),
        gpu_only(Shape(14, 2, 64, 16, bfloat16)),
        gpu_only(Shape(40, 1, 80, 1, bfloat16)),
        gpu_only(Shape(8, 4, 256, 16, bfloat16)),
    ],
    ids=str,
)
def test_mixed_step(shape):
    Step(shape, [(0, 1), (150, 1), (31, 1), (0, 19), (70, 9)]).assert_kernels_agree()


@runs_kernel
@pytest.mark.parametrize("shape", [SMALL, gpu_only(LLAMA_8B)], ids=str)
class TestRows:
    def test_decoding_around_the_edges_of_pages_and_tiles(self, shape):
        lengths = [1, 2, 15, 16, 17, 32, 33, 63, 64, 65, 128, 129]
        step = Step(shape, [(length - 1, 1) for length in lengths])
        step.assert_kernels_agree(budget=2)
        step.assert_kernels_agree(budget=64)

    def test_padding_leaves_real_rows_alone(self, shape):
        Step(shape, [(200, 1), (5, 1)], padding=6).assert_kernels_agree()

    def test_more_pieces_than_the_merge_takes_at_once(self, shape):
        Step(shape, [(2300, 1)]).assert_kernels_agree(budget=40)

    def test_prefill_around_the_edges_of_tiles(self, shape):
        rows = [(0, 2), (0, 64), (0, 129), (64, 32), (63, 2), (100, 131)]
        Step(shape, rows).assert_kernels_agree()

    def test_decoding_rows_of_several_tokens(self, shape):
        Step(shape, [(62, 4), (9, 1), (0, 5)], padding=1).assert_kernels_agree(decoding=2)

    def test_a_single_token_after_a_longer_row(self, shape):
        Step(shape, [(40, 1), (0, 5), (40, 1), (0, 1)]).assert_kernels_agree()

    def test_scores_too_large_to_raise_without_subtracting_the_top(self, shape):
        step = Step(shape._replace(dtype=float16), [(200, 1), (70, 20)], sharpness=100)
        step.assert_kernels_agree()


WINDOW_ROWS = [(0, 1), (39, 1), (40, 1), (103, 1), (400, 1), (0, 75), (70, 9), (333, 70)]


@runs_kernel
@pytest.mark.parametrize(
    "shape, window",
    [
        (SMALL, 1),
        (SMALL._replace(page_size=4), 40),
        (Shape(2, 1, 32, 64, float16), 200),
        gpu_only(LLAMA_8B, 40),
        gpu_only(Shape(8, 4, 256, 16, bfloat16), 300),
    ],
    ids=str,
)
def test_a_window_reads_nothing_before_it(shape, window):
    Step(shape, WINDOW_ROWS, padding=2, window=window).assert_kernels_agree(budget=16)


@runs_kernel
def test_the_work_of_a_window_does_not_grow_with_the_context():
    pieces, _ = decode_attention.plan_pieces(ints([3]), ints([65_535]), budget=132, window=1024)
    pieces = pieces[pieces[:, 3] > 0]
    assert (pieces[:, 3] - pieces[:, 2]).sum() == 1024
    assert len(pieces) == 16


@runs_kernel
@cases(
    "rows",
    [
        gpu_only([(100_000, 1)]),
        gpu_only([(30_000, 1), *((7 * row, 1) for row in range(100))]),
        gpu_only([(9000, 1), (0, 2048), (8000, 1000)]),
    ],
)
def test_long_contexts(rows):
    budget = decode_attention.cut_budget(processors=132, kv_heads=LLAMA_8B.kv_heads)
    Step(LLAMA_8B, rows).assert_kernels_agree(budget)


@pytest.mark.parametrize("shape", [SMALL, Shape(9, 3, 80, 1, float32)], ids=str)
@pytest.mark.parametrize("window", [0, 1, 17])
def test_reference(shape, window):
    step = Step(shape, [(0, 1), (150, 1), (0, 19), (70, 9), (40, 1)], window=window)
    step.assert_agrees(attention.reference)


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


@runs_kernel
@every_option
@pytest.mark.parametrize(
    "shape",
    [
        Shape(2, 1, 24, 16, float16),
        gpu_only(Shape(6, 2, 64, 16, float32)),
        gpu_only(Shape(16, 4, 256, 16, bfloat16)),
        gpu_only(LLAMA_8B),
    ],
    ids=str,
)
def test_options(shape, options):
    Step(shape, OPTION_ROWS, padding=1, **options).assert_kernels_agree()


@runs_kernel
@pytest.mark.parametrize("options", [{}, OPTIONS["images past a window"]], ids=["plain", "window"])
def test_wide_heads_with_the_tiles_of_rdna(options, monkeypatch):
    card = dataclasses.replace(target(), hopper=False, rdna=True)
    monkeypatch.setattr(prefill_attention, "target", lambda: card)
    monkeypatch.setattr(prefill_attention, "tile_for", prefill_attention.tile_for.__wrapped__)
    Step(Shape(1, 1, 256, 32, float16), OPTION_ROWS, **options).assert_kernels_agree()


@every_option
def test_options_of_the_reference(options):
    Step(Shape(6, 2, 24, 16, float32), OPTION_ROWS, **options).assert_agrees(attention.reference)
