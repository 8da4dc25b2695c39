import pytest
import torch
from torch import bfloat16, float16, float32

from inspan.kernels import norm
from inspan.kernels.norm import Norm
from tests.kernels.support import assert_close, cases, gpu_only, normal, runs_kernel


@runs_kernel
@pytest.mark.parametrize("adds", [False, True])
@cases(
    "width, dtype, scale",
    [
        (4, float32, 1e-3),  # small enough for eps to matter
        (576, float32, 1),
        (896, float16, 1000),  # the squares overflow float16
        gpu_only(4096, bfloat16, 1),
        gpu_only(16384, bfloat16, 1),
    ],
)
def test_kernel_matches_reference(width, dtype, scale, adds):
    residual, delta = normal(2, 5, width, dtype=dtype, scale=scale)
    arguments = (delta if adds else None, Norm(normal(width, dtype=dtype), 1e-5))
    expected_residual = residual.clone()
    assert_close(norm.add_norm(residual, *arguments), norm.reference(expected_residual, *arguments))
    assert torch.equal(residual, expected_residual)


def test_reference_matches_torch():
    residual, delta = normal(2, 5, 96, scale=1e-2)
    weight, total = normal(96), residual + delta
    expected = torch.nn.functional.rms_norm(total, [96], weight, 1e-5)
    assert_close(norm.reference(residual, delta, Norm(weight, 1e-5)), expected)
    assert torch.equal(residual, total)
