"""Attention among an image's patches, and their rope over rows and columns."""

import functools

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from inspan.core.model.vision import VisionSpec
from inspan.kernels.attention.image_attention import image_attention
from inspan.kernels.toolchain import HAS_TRITON, target
from inspan.kernels.triton_trial import why_triton_is_unusable

MOST_SCORES = 1 << 24  # held at once, where PyTorch has no fused kernel for the card
# Not cuDNN's, which builds a plan for every new size of image.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Each is [patches, heads, head size]."""
    if _uses_own_kernel(queries.device):
        return image_attention(queries, keys, values)
    queries, keys, values = (each.transpose(0, 1)[None] for each in (queries, keys, values))
    with sdpa_kernel(_BACKENDS):
        run = scaled_dot_product_attention if _is_fused(queries, keys, values) else _in_pieces
        return run(queries, keys, values)[0].transpose(0, 1)


@functools.cache
def _uses_own_kernel(device: torch.device) -> bool:
    """On RDNA, PyTorch's fused attention is often off, and has been seen to give NaN when on."""
    is_amd = device.type == "cuda" and bool(torch.version.hip)
    return is_amd and HAS_TRITON and not why_triton_is_unusable() and target().rdna


def _is_fused(queries: Tensor, keys: Tensor, values: Tensor) -> bool:
    if queries.is_cpu:
        return True
    call = cuda.SDPAParams(queries, keys, values, None, 0.0, False, False)
    return cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call)


def _in_pieces(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    mixed, step = torch.empty_like(queries), max(1, MOST_SCORES // keys.shape[2])
    for head in range(queries.shape[1]):
        for start in range(0, queries.shape[2], step):
            mixed[:, head, start : start + step] = scaled_dot_product_attention(
                queries[:, head, start : start + step], keys[:, head], values[:, head]
            )
    return mixed


def grid_angles(spec: VisionSpec, grid: Tensor, staggered: bool) -> Tensor:
    """[patches, head size / 2], of which half turn with the row and half with the column.

    Rows take every second frequency. Columns take the same ones, or if `staggered` the others.
    """
    size = spec.hidden_size // spec.heads
    frequencies = spec.rope_theta ** -(torch.arange(0, size, 2, device=grid.device) / size)
    rows, columns = (torch.arange(count, device=grid.device) for count in grid.shape[:2])
    down = rows[:, None, None] * frequencies[0::2]
    across = columns[None, :, None] * frequencies[int(staggered) :: 2]
    shape = (len(rows), len(columns), size // 4)
    return torch.cat([down.expand(shape), across.expand(shape)], 2).flatten(0, 1)


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    """`x` is [patches, heads, head size]. The result is float32."""
    cos, sin = angles[:, None].cos(), angles[:, None].sin()
    first, second = x.chunk(2, 2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], 2)
