"""The decode and prefill kernels and their reference, each against dense attention in float64."""

import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import bfloat16, float16, float32

from inspan.kernels import attention, decode_attention, prefill_attention
from inspan.kernels.paged_cache import AttentionLayout, LayerCache, Rows
from inspan.kernels.toolchain import ceil_div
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


def dense_attention(queries, keys, values, window):
    """The queries are those of the context's last tokens."""
    count, heads, head_size = queries.shape
    hidden = torch.ones(count, len(keys), dtype=torch.bool, device=DEVICE)
    hidden.triu_(len(keys) - count + 1)
    if window:
        hidden |= torch.ones_like(hidden).tril_(len(keys) - count - window)
    out = []
    for head in range(heads):
        kv_head = head * keys.shape[1] // heads
        scores = queries[:, head].double() @ keys[:, kv_head].double().T / math.sqrt(head_size)
        out.append(scores.masked_fill_(hidden, -math.inf).softmax(1) @ values[:, kv_head].double())
    return torch.stack(out, dim=1)


class Step:
    """Random contexts on shuffled pages. Whatever a kernel has no business reading holds NaN."""

    def __init__(self, shape, starts_and_counts, padding=0, sharpness=3.0, window=0):
        heads, kv_heads, head_size, page_size, dtype = shape
        starts, counts = np.array(starts_and_counts, np.int32).T
        slots = (torch.randperm(len(starts)) + 1).int().numpy()
        self.rows, self.padding, self.window = Rows(slots, starts, counts), padding, window
        # Queries are a slice of the QKV product. Sharp scores keep long averages far from zero.
        qkv = normal(counts.sum() + padding, heads + 2, head_size, dtype=dtype, scale=sharpness)
        self.queries = qkv[:, :heads]

        needs = [ceil_div(int(length), page_size) for length in starts + counts]
        grants = ints(torch.randperm(sum(needs)) + 1).split(needs)  # page 0 stays unwritten
        self.table = ints(np.zeros((len(slots) + 1, max(needs))))
        cells = (2, sum(needs) + 1, kv_heads, page_size, head_size)
        self.cache = LayerCache(*torch.full(cells, math.nan, dtype=dtype, device=DEVICE))
        expected = []
        row_queries = self.queries[: counts.sum()].split(counts.tolist())
        for slot, start, queries, pages in zip(slots, starts, row_queries, grants, strict=True):
            self.table[slot, : len(pages)] = pages
            context = normal(2, start + len(queries), kv_heads, head_size, dtype=dtype)
            first = max(start + 1 - window, 0) if window else 0
            positions = torch.arange(first, context.shape[1], device=DEVICE)
            for part, content in zip(self.cache, context, strict=True):
                part[pages[positions // page_size], :, positions % page_size] = content[first:]
            expected.append(dense_attention(queries, *context, window))
        self.expected = torch.cat(expected)

    def assert_kernels_agree(self, budget=8):
        room = self.rows.decoding + self.padding
        tile = prefill_attention.tile_for(self.queries.shape[2], self.queries.element_size())
        work = (
            *decode_attention.plan_pieces(self.rows, budget, room, self.window),
            prefill_attention.plan_tiles(self.rows, tile.queries),
        )
        layout = AttentionLayout(self.rows, self.table, *map(ints, work), self.window)
        out = attention.paged_attention(self.queries, self.cache, layout)
        assert_close(out[: len(self.expected)], self.expected)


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


def test_the_work_of_a_window_does_not_grow_with_the_context():
    rows = Rows(*np.array([[3], [65_535], [1]], np.int32))
    pieces, _ = decode_attention.plan_pieces(rows, budget=132, room=1, window=1024)
    assert (pieces[:, 3] - pieces[:, 2]).sum() == 1024
    assert np.count_nonzero(pieces[:, 3]) == 16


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
    out = attention.reference(
        step.queries, step.cache, AttentionLayout(step.rows, step.table, *[ints([])] * 3, window)
    )
    assert_close(out, step.expected)
