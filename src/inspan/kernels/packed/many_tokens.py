"""A packed matrix's product with many tokens, which the vendor's library does best."""

import torch
from torch import Tensor

from inspan.kernels.packed.layout import Packed
from inspan.kernels.packed.unpack import unpack_rows

_UNPACKED_VALUES = 1 << 26  # at a time, which bounds the memory that it takes


def library_product(
    x: Tensor, x_scales: Tensor | None, weight: Packed, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """With `x_scales`, `x` is in fp8. Else the weights are unpacked for the product."""
    if x_scales is not None:
        codes, scales = weight.codes.view(x.dtype), weight.scales.float()
        return torch._scaled_mm(
            x, codes.T, x_scales[:, None], scales.view(1, -1), bias, None, dtype, True
        )
    rows, columns = weight.shape
    out = x.new_empty(len(x), rows)
    each = max(_UNPACKED_VALUES // columns // 256, 1) * 256
    for first in range(0, rows, each):
        values = unpack_rows(weight, first, min(each, rows - first), dtype)
        torch.mm(x, values.T, out=out[:, first : first + each])
    return out if bias is None else out.add_(bias)
