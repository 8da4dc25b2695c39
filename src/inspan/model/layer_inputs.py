"""Embeddings for each layer: made once a step, and then added by a block in every layer.

Every rank of a stage holds all of its layers' part, so none of this needs a sum over ranks.
"""

import torch
from torch import Tensor

from inspan.core.model.spec import LayerInputSpec, ModelSpec
from inspan.kernels.embed import Extras
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.linear import project
from inspan.model.norms import load_norm
from inspan.model.residual import Residual
from inspan.model.sharding import Cut
from inspan.model.weights import Weights


class LayerEmbeddings:
    """A token's row of a table, plus the norm of a projection of its usual embedding."""

    def __init__(
        self, model: ModelSpec, spec: LayerInputSpec, kernels: Kernels, weights: Weights
    ) -> None:
        layers, hidden = weights.shard.layers(len(model.layers)), model.hidden_size
        own = Cut(len(model.layers), layers.start, layers.stop).times(spec.size)
        self._kernels = kernels
        self._size = spec.size
        self._image_row = spec.image_row
        self._table = weights.matrix("layer_embedding", spec.vocab_size, own)
        self._extras = Extras(torch.tensor(spec.size**0.5, dtype=weights.dtype).item())
        self._projection = weights.matrix("layer_projection", own, hidden)
        norm = load_norm(model, weights, "layer_projection_norm", spec.size)
        self._norm = norm._replace(eps=norm.eps * hidden)  # as if its input were over √hidden

    @classmethod
    def if_any(
        cls, model: ModelSpec, kernels: Kernels, weights: Weights
    ) -> "LayerEmbeddings | None":
        spec = next((one for one in model.layers[0].after if isinstance(one, LayerInputSpec)), None)
        return cls(model, spec, kernels, weights) if spec else None

    def __call__(self, step: Step, embedded: Tensor) -> Tensor:
        kernels, tokens = self._kernels, step.tokens
        if step.image_features:
            tokens = tokens.index_fill(0, step.image_features[0].long(), self._image_row)
        rows = kernels.embed(tokens, self._table, embedded.dtype, 0, self._extras)
        projected = project(kernels, embedded, self._projection)
        kernels.norm_and_add(rows.view(-1, self._size), projected.view(-1, self._size), self._norm)
        return rows.mul_(0.5**0.5).view(len(tokens), -1, self._size)


class LayerInput:
    def __init__(
        self, model: ModelSpec, spec: LayerInputSpec, kernels: Kernels, weights: Weights
    ) -> None:
        assert weights.layer is not None
        self._kernels = kernels
        self._index = weights.shard.layers(len(model.layers)).index(weights.layer)
        self._activation = spec.activation
        self._gate = weights.matrix("layer_input_gate", spec.size, model.hidden_size)
        self._output = weights.matrix("layer_input_output", model.hidden_size, spec.size)
        self._norm = load_norm(model, weights, "layer_input_norm")

    def __call__(self, stream: Residual, step: Step) -> None:
        assert stream.layer_inputs is not None
        kernels, x = self._kernels, stream.settled()
        product = kernels.fused_product if len(x) <= kernels.fused_rows else kernels.product
        gates = product(x, self._gate, None, activation=self._activation)
        gated = gates.mul_(stream.layer_inputs[:, self._index])
        kernels.norm_and_add(x, product(gated, self._output, None), self._norm)
