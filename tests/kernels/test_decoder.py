"""The kernels in a chain, as a model runs them. Where launches overlap, a race shows up here."""

import torch
from torch import float16, float32

from inspan.kernels.suite import REFERENCE, TRITON
from tests.kernels.decoder_cases import (
    every_style,
    logits_of_all_steps,
)
from tests.kernels.support import cases, gpu_only, runs_kernel


@runs_kernel
@every_style
@cases(
    "dtype, hidden_size, layers, tolerance",
    [(float32, 24, 2, 1e-4), (float16, 64, 2, 3e-2), gpu_only(float16, 1024, 6, 3e-2)],
)
def test_kernels_give_the_logits_of_the_references(dtype, hidden_size, layers, tolerance, style):
    actual = logits_of_all_steps(TRITON, dtype, hidden_size, layers, style)
    expected = logits_of_all_steps(REFERENCE, float32, hidden_size, layers, style)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
