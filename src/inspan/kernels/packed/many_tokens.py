"""A packed matrix's product with many tokens, which the vendor's library does best."""

import functools

import torch
from torch import Tensor

from inspan.kernels.packed.layout import Packed
from inspan.kernels.packed.unpack import unpack_rows

_UNPACKED_VALUES = 1 << 26  # at a time, which bounds the memory that it takes


@functools.cache
def library_takes_fp8(device: torch.device, fp8: torch.dtype) -> bool:
    """With a scale for each row. That depends on the card and on the library's build, so try it."""
    draws = torch.Generator().manual_seed(0)
    x, codes = (torch.randn(256, 256, generator=draws).to(fp8) for _ in range(2))
    x_scales, scales = torch.rand(2, 256, generator=draws)
    expected = (x.float() * x_scales[:, None]) @ (codes.float() * scales[:, None]).T
    try:
        left, right = (x.to(device), x_scales.to(device)), (codes.to(device), scales.to(device))
        found = _scaled_product(*left, *right).cpu()
    except RuntimeError:
        return False
    return bool((found - expected).norm() < 0.01 * expected.norm())


def _scaled_product(
    x: Tensor,
    x_scales: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    return torch._scaled_mm(
        x, codes.T, x_scales[:, None], scales.view(1, -1), bias, None, dtype, True
    )


def library_product(
    x: Tensor, x_scales: Tensor | None, weight: Packed, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """With `x_scales`, `x` is in fp8. Else the weights are unpacked for the product."""
    if x_scales is not None:
        codes, scales = weight.codes.view(x.dtype), weight.scales.float()
        return _scaled_product(x, x_scales, codes, scales, bias, dtype)
    rows, columns = weight.shape
    out = x.new_empty(len(x), rows)
    each = max(_UNPACKED_VALUES // columns // 256, 1) * 256
    for first in range(0, rows, each):
        values = unpack_rows(weight, first, min(each, rows - first), dtype)
        torch.mm(x, values.T, out=out[:, first : first + each])
    return out if bias is None else out.add_(bias)
