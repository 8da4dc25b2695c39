"""The head that turns a text's pooled stream into its embedding, or into its labels' logits."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from inspan.core.model.pooling import DenseActivation
from inspan.core.model.spec import ModelSpec
from inspan.model.sharding import Cut
from inspan.model.weights import Weights

_ACTIVATIONS: dict[DenseActivation, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}


class PoolingHead:
    """It is small, so every rank holds it whole, and it works in float32."""

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        assert spec.pooling
        self._layers = []
        inputs = spec.hidden_size * len(spec.pooling.modes)
        for index, layer in enumerate(spec.pooling.layers):
            rows = {f"dense_{index}": layer.outputs}
            bias = weights.stacked(rows, kind="bias") if layer.bias else None
            self._layers.append((weights.stacked(rows, inputs), bias, layer.activation))
            inputs = layer.outputs
        table = "embedding" if spec.tied_embeddings else "head"
        self._answers = [
            weights.stacked({table: Cut(spec.vocab_size, token, token + 1)}, inputs)
            for token in map(int, spec.pooling.answers)
        ]

    def __call__(self, pooled: Tensor) -> Tensor:
        x = pooled.float()
        for weight, bias, activation in self._layers:
            x = functional.linear(x, weight.float(), None if bias is None else bias.float())
            x = _ACTIVATIONS[activation](x)
        if not self._answers:
            return x
        yes, *no = (functional.linear(x, row.float()) for row in self._answers)
        return yes - no[0] if no else yes
