import math

import numpy as np
import pytest
import torch

from inspan.kernels.attention import paged
from inspan.kernels.attention.paged_cache import AttentionLayout, LayerCache
from inspan.kernels.toolchain import ceil_div
from tests.kernels.attention_cases import OPTION_ROWS, Shape, Step, every_option
from tests.kernels.cpu.support import every_dtype, fenced, ints
from tests.kernels.steps import make_step
from tests.kernels.support import HAS_GPU


def random_step(
    starts_and_counts, shape=(9, 3, 64, 16), dtype=torch.bfloat16, sharpness=3.0, window=0
):
    """Contexts on shuffled pages. Whatever a kernel has no business reading holds NaN."""
    heads, kv_heads, head_size, page_size = shape
    starts, counts = np.array(starts_and_counts, np.int32).T
    slots = (torch.randperm(len(starts)) + 1).int().numpy()
    needs = [ceil_div(int(length), page_size) for length in starts + counts]
    grants = ints(torch.randperm(sum(needs)) + 1).split(needs)  # page 0 stays unwritten
    table = ints(np.zeros((len(slots) + 1, max(needs))))
    cache = fenced(2, sum(needs) + 1, kv_heads, page_size, head_size, dtype=dtype).fill_(math.nan)
    for slot, start, length, pages in zip(slots, starts, starts + counts, grants, strict=True):
        table[slot, : len(pages)] = pages
        positions = torch.arange(max(start + 1 - window, 0) if window else 0, length)
        context = torch.randn(len(positions), 2, kv_heads, head_size, dtype=dtype)
        cache[:, pages[positions // page_size], :, positions % page_size] = context
    queries = fenced(int(counts.sum()), heads, head_size, scale=sharpness)
    step = make_step(np.stack([slots, starts, counts], axis=1).tolist())
    layout = AttentionLayout(step.rows, table, None, None, window)
    return queries, LayerCache(*cache), layout


def assert_agrees(kernels, step, tolerance=3e-5):
    expected = paged.reference(*step)
    torch.testing.assert_close(kernels.attention(*step), expected, atol=tolerance, rtol=0)


@every_dtype
@pytest.mark.parametrize(
    "shape",
    [(2, 2, 16, 1), (9, 3, 64, 16), (7, 1, 80, 32), (3, 1, 22, 4), (70, 1, 6, 2), (4, 2, 256, 256)],
    ids=str,
)
def test_mixed_step(kernels, shape, dtype):
    assert_agrees(kernels, random_step([(0, 1), (300, 1), (31, 1), (0, 39), (70, 9)], shape, dtype))


def test_decoding_around_the_edges_of_pages_and_pieces(kernels):
    lengths = [1, 2, 3, 4, 5, 15, 16, 17, 127, 128, 129, 256, 257, 2300]
    assert_agrees(kernels, random_step([(length - 1, 1) for length in lengths]))


def test_prefill_around_the_edges_of_tiles(kernels):
    rows = [(0, 2), (0, 64), (0, 129), (64, 32), (31, 2), (100, 131), (2000, 21), (0, 22)]
    assert_agrees(kernels, random_step(rows))


@pytest.mark.parametrize("window", [1, 5, 40, 128, 129, 300])
def test_a_window_reads_nothing_before_it(kernels, window):
    rows = [(0, 1), (39, 1), (40, 1), (128, 1), (700, 1), (0, 75), (70, 9), (333, 170)]
    assert_agrees(kernels, random_step(rows, window=window))


def test_a_single_token_after_a_longer_row(kernels):
    assert_agrees(kernels, random_step([(40, 1), (0, 5), (40, 1), (0, 1)]))


@pytest.mark.parametrize("window", [0, 3])
def test_short_rows_among_long_ones(kernels, window):
    rows = [(126, 4), (9, 1), (300, 13), (40, 12), (7, 1), (5, 30), (0, 2)]
    assert_agrees(kernels, random_step(rows, window=window))


def test_scores_too_large_to_raise_without_subtracting_the_top(kernels):
    assert_agrees(kernels, random_step([(400, 1), (70, 20)], sharpness=100), tolerance=1e-3)


@pytest.mark.skipif(HAS_GPU, reason="the step of this test is then built on the GPU")
@every_option
@pytest.mark.parametrize("head_size", [22, 64])
def test_options(kernels, head_size, options):
    step = Step(Shape(6, 2, head_size, 16, torch.float32), OPTION_ROWS, **options)
    step.assert_agrees(kernels.attention)


def test_a_nan_stays_in_its_query(kernels):
    queries, cache, layout = random_step([(200, 1), (9, 1), (5, 30)])
    queries[[0, 20], 4, 7] = math.nan
    spoilt = kernels.attention(queries, cache, layout).isnan().any(dim=2)
    assert spoilt.nonzero().tolist() == [[0, 4], [20, 4]]
