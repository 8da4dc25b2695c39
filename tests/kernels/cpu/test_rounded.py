"""A lone row, rounded to 16-bit integers, against quantised weights."""

import math

import pytest
import torch

from inspan.kernels.linear import matvec
from inspan.kernels.norm import Norm
from inspan.kernels.packed.layout import unpacked
from tests.kernels.cpu.support import assert_close, fenced
from tests.kernels.packings import FORMS, random_packed

WHOLE = [name for name, (packing, _, _) in FORMS.items() if packing.levels == "whole"]


def on_the_grid(columns):
    """Inputs that rounding leaves alone: each eight have a unit, and every fourth is a limit."""
    whole = torch.randint(-32767, 32768, (columns // 8, 8))
    whole[:, ::4] = torch.tensor([32767, -32767])
    return (whole * 2.0 ** torch.randint(-19, -13, (columns // 8, 1))).view(1, columns)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("outputs, columns", [(1, 32), (9, 32), (38, 608), (7, 768), (70, 96)])
def test_inputs_that_need_no_rounding_match_the_reference(rounding_kernels, name, outputs, columns):
    weight, x = random_packed(name, outputs, columns), on_the_grid(columns)
    assert_close(rounding_kernels.fused_product(x, weight, None), matvec.reference(x, weight, None))


@pytest.mark.parametrize("name", WHOLE)
def test_an_outlier_costs_precision_to_its_neighbours_alone(rounding_kernels, name):
    weight, x = random_packed(name, 38, 608), fenced(1, 608)
    x[0, 100] = 300
    half_units = x.abs().view(-1, 8).amax(1).repeat_interleave(8) / 32767 / 2
    error = rounding_kernels.fused_product(x, weight, None) - matvec.reference(x, weight, None)
    assert (error.abs() <= unpacked(weight).abs() @ half_units + 2e-5).all()
    assert error.abs().max() > 5e-5, "nothing was rounded"


def test_the_norm_and_the_gate_go_with_it(rounding_kernels):
    weight, x, stream = random_packed("Q4_K", 38, 608), fenced(1, 608), fenced(1, 19)
    given = x, weight, fenced(38).half(), Norm(fenced(608).half(), 0.1), True
    expected = matvec.reference(*given, stream.clone())
    actual = rounding_kernels.fused_product(*given, stream)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0"])
def test_zeros_give_zeros_and_no_number_gives_none(rounding_kernels, name):
    weight, x = random_packed(name, 19, 96), torch.zeros(1, 96)
    assert not rounding_kernels.fused_product(x, weight, None).any()
    for value in (math.nan, math.inf, -math.inf):
        x[0, 95] = value
        assert rounding_kernels.fused_product(x, weight, None).isnan().all()


def test_several_rows_are_not_rounded(kernels, rounding_kernels):
    given = fenced(97, 96), random_packed("Q4_0", 19, 96), None
    assert torch.equal(rounding_kernels.fused_product(*given), kernels.fused_product(*given))
