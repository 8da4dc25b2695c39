"""How much of a token each value head writes, and how much of its memory it keeps."""

from __future__ import annotations

import torch
from torch import Tensor

from inspan.kernels.delta.weights import DeltaWeights
from inspan.kernels.toolchain import jit, tl


def reference(inputs: Tensor, weights: DeltaWeights) -> tuple[Tensor, Tensor]:
    """The share that is written and the log of the share that is kept, as [tokens, value heads]."""
    write, decay = inputs[:, -2 * weights.value_heads :].float().chunk(2, dim=1)
    steps = torch.nn.functional.softplus(decay + weights.decay_bias)
    return write.sigmoid(), -weights.log_rates.exp() * steps


@jit()
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))


@jit()
def read_gates(
    ends: tl.tensor,
    real: tl.tensor,
    log_rates: tl.tensor,
    decay_bias: tl.tensor,
    head: tl.tensor,
    VALUE_HEADS: tl.constexpr,
) -> tl.tensor:
    """`ends` points past each token's input. One that is not `real` changes no memory."""
    write = tl.load(ends - 2 * VALUE_HEADS + head, real, other=0.0).to(tl.float32)
    decay = tl.load(ends - VALUE_HEADS + head, real, other=0.0).to(tl.float32)
    decay += tl.load(decay_bias + head)
    log_kept = -tl.exp(tl.load(log_rates + head)) * softplus(decay)
    return tl.where(real, 1.0 / (1.0 + tl.exp(-write)), 0.0), tl.where(real, log_kept, 0.0)
