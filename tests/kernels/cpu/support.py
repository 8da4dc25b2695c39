"""Like tests.kernels.support, but always on the CPU."""

import math

import pytest
import torch

every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=lambda dtype: str(dtype)[6:]
)
_FENCE = 64


def fenced(*shape, dtype=torch.float32, scale=1.0):
    """Random values between NaNs, which spoil the result of a kernel that reads too far."""
    storage = torch.full((math.prod(shape) + 2 * _FENCE,), math.nan, dtype=dtype)
    return storage[_FENCE:-_FENCE].view(shape).normal_(std=scale)


def fences_stand(tensor):
    storage = tensor.as_strided((tensor.numel() + 2 * _FENCE,), (1,), 0)
    return bool(storage[:_FENCE].isnan().all() and storage[-_FENCE:].isnan().all())


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=2e-5)
