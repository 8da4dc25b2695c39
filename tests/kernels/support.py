"""Kernels run on the GPU if there is one, else in Triton's interpreter (see tests/conftest.py)."""

import pytest
import torch

from inspan.kernels.toolchain import HAS_TRITON

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")

KERNEL_MARKS = [
    pytest.mark.gpu,
    pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed"),
    # The interpreter computes with NumPy, which warns of infinities even in lanes that are dropped.
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:triton.runtime.interpreter"),
]
_needs_gpu = pytest.mark.skipif(
    not HAS_GPU, reason="needs a GPU: the interpreter gets bfloat16 wrong and is slow at this size"
)
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def runs_kernel(test):
    for mark in KERNEL_MARKS:
        test = mark(test)
    return test


def gpu_only(*values):
    return pytest.param(*values, marks=_needs_gpu)


def cases(names, rows):
    """`parametrize`, with dtypes named in the test's id."""
    return pytest.mark.parametrize(
        names, rows, ids=lambda value: str(value)[6:] if isinstance(value, torch.dtype) else None
    )


def normal(*shape, dtype=torch.float32, scale=1.0):
    return torch.empty(shape, dtype=dtype, device=DEVICE).normal_(std=scale)


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32, device=DEVICE)


def floats(values):
    return torch.as_tensor(values, dtype=torch.float32, device=DEVICE)


def assert_close(actual, expected):
    """To within the rounding of `actual`'s dtype, for values of about one."""
    tolerance = _TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)
