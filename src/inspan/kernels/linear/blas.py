"""The general matrix product, which PyTorch hands to one of the vendor's libraries."""

import math
import os
import time
from collections.abc import Callable

import torch
from torch import Tensor

from inspan.kernels.packed.layout import Matrix, Packed, ordered, unpacked

_NAMES = {"cublas": "rocBLAS", "cublaslt": "hipBLASLt"}  # PyTorch has NVIDIA's names for both
_VARIABLES = {"TORCH_BLAS_PREFER_HIPBLASLT", "TORCH_BLAS_PREFER_CUBLASLT"}
_LEAST_GAIN = 1.5  # far above the noise, so that every start chooses alike and a seed repeats
_ROWS, _WIDTH, _REPEATS = 512, 4096, 5
_WIDENED_VALUES = 1 << 20  # few enough to stay in a CPU's cache until they are used


def prefer_the_faster_library(dtype: torch.dtype, notify: Callable[[str], None]) -> None:
    """On RDNA either may be several times as fast, and PyTorch's builds differ in their choice."""
    if _VARIABLES & os.environ.keys():
        return
    prefer = torch.backends.cuda.preferred_blas_library
    default = prefer()
    other = "cublas" if str(default).endswith("Cublaslt") else "cublaslt"
    before = _seconds(dtype)
    try:
        prefer(other)
        after = _seconds(dtype)
    except RuntimeError:  # it has no code for this card
        after = math.inf
    if before > _LEAST_GAIN * after:
        notify(f"Using {_NAMES[other]}, which multiplies {before / after:.1f} times as fast here.")
    else:
        prefer(default)


def _seconds(dtype: torch.dtype) -> float:
    weight = torch.ones(_WIDTH, _WIDTH, dtype=dtype, device="cuda")
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        torch.nn.functional.linear(weight[:_ROWS], weight)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def matmul(x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias. A CPU keeps 16-bit weights, but float32 is 8× faster on AVX2."""
    if isinstance(weight, Packed):
        x = ordered(x, weight.order)
    elif x.dtype == weight.dtype:
        return torch.nn.functional.linear(x, weight, bias)
    out = x.new_empty(len(x), len(weight))
    rows = max(1, _WIDENED_VALUES // weight.shape[1])
    for first in range(0, len(weight), rows):
        block = weight[first : first + rows]
        values = unpacked(block) if isinstance(block, Packed) else block
        torch.mm(x, values.to(x.dtype).T, out=out[:, first : first + rows])
    return out if bias is None else out.add_(bias)
