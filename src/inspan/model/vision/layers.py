"""The products and norms that towers are built from, in plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from inspan.core.model.vision import TowerActivation, VisionSpec
from inspan.model.weights import Weights

Layer = Callable[[Tensor], Tensor]
ACTIVATIONS: dict[TowerActivation, Layer] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


@dataclass(frozen=True)
class Linear:
    """Works in its input's type, which on a CPU may be wider than the weights'."""

    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return functional.linear(x, self.weight.to(x.dtype), bias)


@dataclass(frozen=True)
class Parts:
    """Loads layers. Norms work in float32, and return `dtype`, which products work in."""

    spec: VisionSpec
    weights: Weights
    dtype: torch.dtype
    on_progress: Callable[[], None]

    def of_layer(self, layer: int) -> "Parts":
        return replace(self, weights=replace(self.weights, layer=layer))

    def linear(self, outputs: dict[str, int], inputs: int, bias: bool) -> Linear:
        weight = self.weights.stacked(outputs, inputs)
        return Linear(weight, self.weights.stacked(outputs, kind="bias") if bias else None)

    def patch_embedding(self, bias: bool) -> Linear:
        """A convolution whose stride is its size is a product."""
        inputs = 3 * self.spec.frames * self.spec.patch_size**2
        return self.linear({"vision_patches": self.spec.hidden_size}, inputs, bias)

    def position_table(self) -> Tensor:
        """[side, side, hidden]"""
        side = self.spec.side
        table = self.weights.stacked({"vision_positions": side**2}, self.spec.hidden_size)
        return table.view(side, side, -1)

    def layer_norm(self, part: str, patches: int = 1) -> Layer:
        size, eps, dtype = patches * self.spec.hidden_size, self.spec.norm_eps, self.dtype
        gain = self.weights.stacked({part: size}).float()
        bias = self.weights.stacked({part: size}, kind="bias").float()
        return lambda x: functional.layer_norm(x.float(), [size], gain, bias, eps).to(dtype)

    def rms_norm(self, part: str, eps: float | None = None, plus_one: bool = False) -> Layer:
        size, eps, dtype = self.spec.hidden_size, eps or self.spec.norm_eps, self.dtype
        gain = self.weights.stacked({part: size})
        return lambda x: functional.rms_norm(x.float(), [size], gain.float() + plus_one, eps).to(
            dtype
        )
