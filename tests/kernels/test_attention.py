"""The decode and prefill kernels and their reference, each against dense attention in float64."""

import dataclasses

import pytest
from torch import bfloat16, float16, float32

from inspan.kernels.attention import online_softmax, paged, prefill_attention
from inspan.kernels.attention.pieces import cut_budget, plan_pieces
from inspan.kernels.attention.prefill_attention import Tile
from inspan.kernels.toolchain import target
from tests.kernels.attention_cases import (
    OPTION_ROWS,
    OPTIONS,
    Shape,
    Step,
    every_option,
)
from tests.kernels.support import cases, gpu_only, ints, runs_kernel

SMALL = Shape(2, 1, 32, 16, float32)
LLAMA_8B = Shape(32, 8, 128, 16, bfloat16)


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
        Shape(2, 1, 512, 16, float16),
        gpu_only(Shape(16, 2, 512, 16, bfloat16)),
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
    pieces, _ = plan_pieces(ints([3]), ints([65_535]), budget=132, window=1024)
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
    budget = cut_budget(processors=132, kv_heads=LLAMA_8B.kv_heads)
    Step(LLAMA_8B, rows).assert_kernels_agree(budget)


@pytest.mark.parametrize("shape", [SMALL, Shape(9, 3, 80, 1, float32)], ids=str)
@pytest.mark.parametrize("window", [0, 1, 17])
def test_reference(shape, window):
    step = Step(shape, [(0, 1), (150, 1), (0, 19), (70, 9), (40, 1)], window=window)
    step.assert_agrees(paged.reference)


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


@runs_kernel
def test_the_widest_heads_in_slices_as_on_rdna(monkeypatch):
    card = dataclasses.replace(target(), hopper=False, rdna=True)
    monkeypatch.setattr(online_softmax, "target", lambda: card)
    Step(Shape(2, 1, 512, 16, float16), [(40, 1), (20, 19)]).assert_kernels_agree()


@runs_kernel
@cases("shape", [Shape(1, 1, 128, 16, float16), gpu_only(LLAMA_8B)])
def test_pages_that_are_looked_up_a_tile_ahead(shape, monkeypatch):
    monkeypatch.setattr(prefill_attention, "GLUON_RELEASES", ())
    monkeypatch.setattr(prefill_attention, "tile_for", lambda *_: Tile(128, 128, 256, 3))
    for window in (0, 450):
        Step(shape, [(700, 9), (128, 3)], window=window).assert_kernels_agree()


@every_option
def test_options_of_the_reference(options):
    Step(Shape(6, 2, 24, 16, float32), OPTION_ROWS, **options).assert_agrees(paged.reference)
