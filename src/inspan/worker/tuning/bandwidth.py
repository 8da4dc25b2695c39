"""How near one stream comes to the speed at which the card can read its memory."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from inspan.kernels.moe.experts import Experts
from inspan.kernels.packed.layout import Matrix
from inspan.kernels.suite import Kernels
from inspan.model.weights import bytes_of
from inspan.worker.tuning.tile_search import time_step

_PROBE_BYTES = 1 << 29  # well past any card's cache


class ReadWeights:
    """`kernels` count the bytes of weights that the steps of a lone token read."""

    def __init__(self, inner: Kernels) -> None:
        def fused_product(x: Tensor, weight: Matrix, *rest: Any, **options: Any) -> Tensor:
            self._count += bytes_of(weight)
            return inner.fused_product(x, weight, *rest, **options)

        def mix_experts(x: Tensor, logits: Tensor, experts: Experts, *rest: Any) -> Tensor:
            held = bytes_of(experts.gate_up) + bytes_of(experts.down)
            self._count += held * experts.routing.active // experts.routing.held
            return inner.mix_experts(x, logits, experts, *rest)

        self._count = 0
        self.kernels = replace(inner, fused_product=fused_product, mix_experts=mix_experts)

    def during(self, forward: Callable[[], object]) -> int:
        self._count = 0
        forward()
        return self._count


def measure_bandwidth(device: torch.device) -> float:
    """Bytes a second, by the better of a copy and a plain read."""
    source = torch.randint(1 << 30, (_PROBE_BYTES // 4,), dtype=torch.int32, device=device)
    copied = torch.empty_like(source)
    copy = time_step(lambda: lambda: copied.copy_(source)[:1]).milliseconds / 2
    read = time_step(lambda: source.amax).milliseconds
    return _PROBE_BYTES / min(copy, read) * 1000


def describe_share(step_bytes: float, seconds: float, bandwidth: float) -> list[str]:
    return [
        f"Measured bandwidth: {bandwidth / 1e9:,.0f} GB/s",
        f"One stream: {1 / seconds:,.1f} tokens/s, each of {step_bytes / 1e9:.2f} GB of weights",
        f"Share of the bandwidth: {step_bytes / seconds / bandwidth:.0%}",
    ]
