"""An fp8 cache against PyTorch's float8 types, code by code."""

import pytest
import torch
from torch import bfloat16, float16, float32

from inspan.kernels.fp8 import as_bytes
from inspan.kernels.suite import REFERENCE, TRITON
from tests.kernels.fp8_cases import (
    assert_reads_every_code,
    assert_writes_as_pytorch,
    every_format,
)
from tests.kernels.support import DEVICE, cases, gpu_only, runs_kernel

every_suite = pytest.mark.parametrize("suite", [REFERENCE, TRITON], ids=lambda suite: suite.name)


@runs_kernel
@every_suite
@every_format
def test_writing(suite, fp8):
    assert_writes_as_pytorch(suite, fp8, DEVICE)


@runs_kernel
@every_suite
@every_format
@cases("dtype", [float32, float16, gpu_only(bfloat16)])
def test_reading(suite, fp8, dtype):
    assert_reads_every_code(suite, fp8, dtype, DEVICE)


@runs_kernel
def test_reading_without_the_help_of_the_card(monkeypatch):
    monkeypatch.setattr("inspan.kernels.attention.online_softmax.for_reading", as_bytes)
    assert_reads_every_code(TRITON, torch.float8_e4m3fn, float16, DEVICE)
