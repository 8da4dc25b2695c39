import itertools
import math

import pytest
import torch

from inspan.kernels.linear import matvec
from inspan.kernels.norm import Norm
from tests.kernels.cpu.support import assert_close, every_dtype, fenced, fences_stand
from tests.kernels.packings import FORMS, random_packed, with_order


@every_dtype
@pytest.mark.parametrize(
    "rows, columns, outputs",
    [(1, 1, 1), (1, 576, 960), (2, 31, 3), (5, 33, 17), (7, 100, 130), (16, 64, 50), (197, 75, 37)],
)
def test_every_fusion_matches_the_reference(kernels, dtype, rows, columns, outputs):
    x = fenced(rows, columns)
    for biased, normed, gated, adds in itertools.product([False, True], repeat=4):
        weight = fenced(outputs * (1 + gated), columns, dtype=dtype, scale=columns**-0.5)
        bias = fenced(len(weight), dtype=dtype) if biased else None
        norm = Norm(fenced(columns, dtype=dtype), 0.1) if normed else None
        stream = fenced(rows, outputs) if adds else None
        expected = matvec.reference(x, weight, bias, norm, gated, stream.clone() if adds else None)
        actual = kernels.fused_product(x, weight, bias, norm, gated, stream)
        assert_close(actual, expected)
        assert not adds or (actual is stream and fences_stand(stream))


@every_dtype
def test_a_row_gives_the_same_bits_in_any_batch(kernels, dtype):
    x, weight = fenced(110, 200), fenced(70, 200, dtype=dtype)
    together = kernels.fused_product(x, weight, None)
    for rows in range(1, 14):
        assert torch.equal(kernels.fused_product(x[-rows:], weight, None), together[-rows:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_is_widened_exactly(kernels, dtype):
    weight = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    actual = kernels.fused_product(torch.ones(1, 1), weight, None)
    torch.testing.assert_close(actual, weight.float().T, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("name", FORMS)
def test_packed_weights_match_the_reference_in_any_batch(kernels, name):
    for outputs, columns in [(1, 32), (19, 608), (7, 768)]:
        weight, x = random_packed(name, 2 * outputs, columns), fenced(8, columns)
        bias, norm = fenced(2 * outputs).half(), Norm(fenced(columns).half(), 0.1)
        together = kernels.fused_product(x, weight, bias, norm, gated=True)
        assert_close(together, matvec.reference(x, weight, bias, norm, gated=True))
        assert torch.equal(kernels.fused_product(x[:1], weight, bias, norm, True), together[:1])


def test_packed_columns_take_their_own_inputs(kernels):
    weight = with_order(random_packed("AWQ", 5, 64), inputs=50)
    x, norm = fenced(3, 50), Norm(fenced(50), 0.1)
    expected = matvec.reference(x, weight, None, norm)
    assert_close(kernels.fused_product(x, weight, None, norm), expected)


def test_the_clamped_gate_matches_the_reference(kernels):
    x, weight = fenced(3, 16), fenced(80, 16, scale=2.0)
    expected = matvec.reference(x, weight, None, gated=True, activation="clamped_silu")
    actual = kernels.fused_product(x, weight, None, gated=True, activation="clamped_silu")
    assert_close(actual, expected)


def test_gates_far_from_zero_stay_finite(kernels):
    weight = torch.tensor([-1e30, -200, -88.5, 0, 88.5, 200, 1e30] + [1.0] * 7)[:, None]
    x = torch.ones(1, 1)
    expected = matvec.reference(x, weight, None, gated=True)
    assert_close(kernels.fused_product(x, weight, None, gated=True), expected)


def test_a_nan_stays_in_its_row(kernels):
    x = fenced(9, 50)
    x[4, 49] = math.nan
    out = kernels.fused_product(x, fenced(40, 50), None, Norm(fenced(50), 0.1), gated=True)
    assert out.isnan().sum(dim=1).tolist() == [0, 0, 0, 0, 20, 0, 0, 0, 0]


def test_tensors_that_c_would_misread_are_refused(kernels):
    with pytest.raises(TypeError, match="contiguous"):
        kernels.fused_product(fenced(8, 4).T, fenced(3, 8), None)
    with pytest.raises(TypeError, match="float32"):
        kernels.fused_product(fenced(4, 8).half(), fenced(3, 8), None)
