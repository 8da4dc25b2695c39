"""The sets of kernels that a model can run on. Each operation's file defines its contract."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from inspan.kernels import (
    activation,
    attention,
    embed,
    matmul,
    matvec,
    norm,
    penalties,
    rope,
    sample,
)
from inspan.kernels.norm import Norm
from inspan.kernels.paged_cache import AttentionLayout, LayerCache


class FusedProduct(Protocol):
    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        norm: Norm | None = None,
        gated: bool = False,
        add_to: Tensor | None = None,
    ) -> Tensor: ...


@dataclass(frozen=True)
class Kernels:
    name: str
    fused_rows: int  # the most rows that `fused_product` takes
    embed: Callable[[Tensor, Tensor, Tensor, torch.dtype], Tensor]
    add_norm: Callable[[Tensor, Tensor | None, Norm], Tensor]
    matmul: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    fused_product: FusedProduct
    gated_activation: Callable[[Tensor], Tensor]
    rope_and_cache: Callable[[Tensor, Tensor, Tensor, rope.Rope, LayerCache], Tensor]
    attention: Callable[[Tensor, LayerCache, AttentionLayout], Tensor]
    apply_penalties: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
    sample: Callable[[Tensor, sample.Draws, Tensor], Tensor]


REFERENCE = Kernels(
    name="pytorch",
    fused_rows=1,
    embed=embed.reference,
    add_norm=norm.reference,
    matmul=matmul.matmul,
    fused_product=matvec.reference,
    gated_activation=activation.reference,
    rope_and_cache=rope.reference,
    attention=attention.reference,
    apply_penalties=penalties.reference,
    sample=sample.reference,
)

TRITON = Kernels(
    name="triton",
    fused_rows=1,
    embed=embed.embed,
    add_norm=norm.add_norm,
    matmul=matmul.matmul,
    fused_product=matvec.matvec,
    gated_activation=activation.gated_activation,
    rope_and_cache=rope.rope_and_cache,
    attention=attention.paged_attention,
    apply_penalties=penalties.apply_penalties,
    sample=sample.sample,
)
