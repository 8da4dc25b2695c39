"""The kernels in a chain, as a model runs them."""

import pytest
import torch

from inspan.kernels.suite import REFERENCE
from tests.kernels.decoder_cases import every_style, logits_of_all_steps
from tests.kernels.support import HAS_GPU


@pytest.mark.skipif(HAS_GPU, reason="the model of this test is then built on the GPU")
@every_style
def test_kernels_give_the_logits_of_the_references(kernels, style):
    actual, expected = (
        logits_of_all_steps(suite, torch.float32, hidden_size=40, layers=3, style=style)
        for suite in (kernels, REFERENCE)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
