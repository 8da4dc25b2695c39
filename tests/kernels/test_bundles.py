"""Decoding rows of several tokens, which share their reads of the cache."""

import pytest
import torch
from torch import bfloat16, float8_e4m3fn, float16, float32

from inspan.kernels.attention import paged
from inspan.kernels.attention.paged_cache import AttentionLayout, LayerCache
from tests.kernels.attention_cases import Shape, Step
from tests.kernels.steps import make_step
from tests.kernels.support import DEVICE, HAS_GPU, KERNEL_MARKS, assert_close, gpu_only

pytestmark = KERNEL_MARKS
REAL_SHAPES = [
    gpu_only(Shape(24, 4, 256, 16, bfloat16)),
    gpu_only(Shape(32, 8, 128, 16, bfloat16)),
    gpu_only(Shape(64, 8, 64, 16, bfloat16)),
]


def assert_agrees(case, decoding, processors, drafts=7):
    step = make_step(case.rows, DEVICE, case.padding, decoding)
    layout = AttentionLayout(step.rows, case.table, None, None, case.window)
    layout.work_lists = paged.plan_attention(
        step, case.cache, case.queries.dtype, case.window, processors, case.queries.shape[1], drafts
    )
    out = paged.paged_attention(case.queries, case.cache, layout, case.extras)
    assert_close(out[: len(case.expected)], case.expected)


@pytest.mark.parametrize(
    "shape",
    [
        Shape(6, 1, 24, 16, float16),
        Shape(2, 2, 16, 4, float32),
        Shape(20, 1, 16, 16, float32),
        *REAL_SHAPES,
    ],
    ids=str,
)
def test_rows_of_every_length_beside_a_prompt(shape):
    case = Step(shape, [(62, 4), (9, 1), (0, 3), (125, 8), (3, 5)], padding=1)
    assert_agrees(case, decoding=4, processors=132 if HAS_GPU else 2)


@pytest.mark.parametrize("shape", [Shape(3, 1, 16, 16, float16), *REAL_SHAPES], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 2},
        {"window": 64, "gated": True, "sinks": True, "cap": 4.0, "fp8": float8_e4m3fn},
    ],
    ids=["plain", "narrow window", "all"],
)
def test_tokens_that_see_nothing_of_a_piece(shape, options):
    """A piece begins at 128, after the first token. A narrow window hides the one before."""
    assert_agrees(Step(shape, [(126, 5)], **options), decoding=1, processors=16)


@pytest.mark.parametrize("shape", [Shape(2, 1, 16, 16, float32), *REAL_SHAPES], ids=str)
def test_more_merges_than_programs(shape):
    assert_agrees(
        Step(shape, [(300, 4), (2, 2)], sinks=True), decoding=2, processors=shape.kv_heads
    )


@pytest.mark.parametrize("shape", REAL_SHAPES, ids=str)
def test_long_contexts(shape):
    rows = [(20_000, 8), *((97 * row, 1 + row % 8) for row in range(70))]
    assert_agrees(Step(shape, rows, padding=3), decoding=len(rows), processors=132)


@pytest.mark.parametrize("heads, reads", [(2, 1), (6, 4), (9, 8)])
def test_a_bundle_reads_its_context_once(heads, reads):
    step, cache = (
        make_step([(0, 992, 8)], DEVICE, decoding=1),
        LayerCache(*torch.empty(2, 1, 1, 16, 16)),
    )
    pieces = paged.plan_attention(step, cache, float32, 0, 4, heads, 7).pieces
    pieces = pieces[pieces[:, 3] > 0]
    assert 992 * reads < (pieces[:, 3] - pieces[:, 2]).sum() <= 1000 * reads
