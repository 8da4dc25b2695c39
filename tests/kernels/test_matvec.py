import pytest
import torch
from torch import bfloat16, float16, float32

from inspan.kernels.linear import matvec
from inspan.kernels.norm import Norm
from tests.kernels.support import assert_close, cases, gpu_only, normal, runs_kernel


@runs_kernel
@cases(
    "rows, columns, dtype, fusions",
    [
        (7, 4, float32, ""),
        (13, 100, float32, "bias"),
        (13, 576, float32, "norm bias"),
        (14, 576, float32, "norm bias gate"),
        (13, 4500, float32, "bias add"),
        (14, 4500, float32, "norm gate"),
        (9, 2048, float16, "norm"),
        (18, 896, float16, "norm gate"),
        (9, 1027, float16, "add"),
        gpu_only(6144, 4096, bfloat16, "norm bias"),
        gpu_only(28672, 4096, bfloat16, "norm gate"),
        gpu_only(4096, 14336, bfloat16, "add"),
        gpu_only(2048, 4096, bfloat16, "add"),
        gpu_only(4096, 1024, bfloat16, "norm"),
        gpu_only(128256, 4096, bfloat16, "norm"),
    ],
)
def test_kernel_matches_reference(rows, columns, dtype, fusions):
    x = normal(1, columns, dtype=dtype)
    weight = normal(rows, columns, dtype=dtype, scale=columns**-0.5)
    bias = normal(rows, dtype=dtype) if "bias" in fusions else None
    norm = Norm(normal(columns, dtype=dtype), 0.1) if "norm" in fusions else None
    add_to = normal(1, rows, dtype=dtype) if "add" in fusions else None
    gated = "gate" in fusions

    # In float32, as the kernel rounds only its result and the reference would round every step.
    wide_bias, wide_sum = (None if t is None else t.to(float32, copy=True) for t in (bias, add_to))
    expected = matvec.reference(x.float(), weight, wide_bias, norm, gated, wide_sum)
    actual = matvec.matvec(x, weight, bias, norm, gated, add_to)
    assert actual.dtype == dtype
    assert add_to is None or actual is add_to
    assert_close(actual, expected)


@pytest.mark.parametrize("stored", [float32, bfloat16], ids=str)
def test_reference_matches_the_steps_done_apart(stored):
    x, gain, stream = normal(1, 64), normal(64), normal(1, 10)
    weight, bias = normal(20, 64, dtype=stored, scale=1 / 8), normal(20, dtype=stored)
    normed = torch.nn.functional.rms_norm(x, [64], gain, 0.1)
    gate, up = (normed @ weight.float().T + bias).chunk(2, dim=1)
    expected = stream + gate * gate.sigmoid() * up
    matvec.reference(x, weight, bias, Norm(gain, 0.1), gated=True, add_to=stream)
    assert_close(stream, expected)
