"""The general matrix product, which PyTorch hands to the vendor's library."""

import torch
from torch import Tensor

from inspan.kernels.packed.layout import Matrix, Packed, ordered, unpacked

_WIDENED_VALUES = 1 << 20  # few enough to stay in a CPU's cache until they are used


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
