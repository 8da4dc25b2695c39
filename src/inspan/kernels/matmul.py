"""The general matrix product, which PyTorch hands to the vendor's library."""

import torch
from torch import Tensor

_WIDENED_VALUES = 1 << 20  # few enough to stay in a CPU's cache until they are used


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias. A CPU keeps 16-bit weights, but float32 is 8× faster on AVX2."""
    if x.dtype == weight.dtype:
        return torch.nn.functional.linear(x, weight, bias)
    out = x.new_empty(len(x), len(weight))
    rows = max(1, _WIDENED_VALUES // weight.shape[1])
    for block, columns in zip(weight.split(rows), out.split(rows, dim=1), strict=True):
        torch.mm(x, block.to(x.dtype).T, out=columns)
    return out if bias is None else out.add_(bias)
