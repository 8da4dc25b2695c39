from types import SimpleNamespace

import pytest
import torch

from inspan.core.settings import Settings
from inspan.worker.device import open_device
from tests.kernels.packings import random_packed
from tests.transport.ranks import placements


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU would be opened")
@pytest.mark.parametrize(
    "asked, stored, is_exact",
    [("float32", "bfloat16", True), ("auto", "float32", True), ("auto", "bfloat16", False)],
)
def test_the_cpu_rounds_no_input_in_float32(monkeypatch, asked, stored, is_exact):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    settings, spec = Settings(model="", dtype=asked), SimpleNamespace(dtype=stored)
    product = open_device(settings, spec, placements([0])[0], print).kernels.fused_product
    torch.manual_seed(0)
    weight, x = random_packed("Q4_0", 16, 64), torch.randn(2, 64)
    assert torch.equal(product(x[:1], weight, None), product(x, weight, None)[:1]) == is_exact
