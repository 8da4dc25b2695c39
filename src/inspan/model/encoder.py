"""The encoder: texts lie end to end with no padding, and nothing is cached."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from inspan.core.model.spec import Activation, AttentionSpec, LayerSpec, ModelSpec, PlainMlpSpec
from inspan.kernels.attention.text_attention import TextSpans
from inspan.kernels.embed import Extras
from inspan.kernels.suite import Kernels
from inspan.model.blocks import CachingBlock
from inspan.model.norms import load_norm
from inspan.model.pooling_head import PoolingHead
from inspan.model.sharding import Cut
from inspan.model.weights import Weights


class Encoder:
    caching: Sequence[CachingBlock] = ()

    def __init__(
        self,
        spec: ModelSpec,
        kernels: Kernels,
        weights: Weights,
        max_length: int,
        activation_dtype: torch.dtype,
        after_layer: Callable[[], None] = lambda: None,
    ) -> None:
        self.spec = spec
        self.shard = weights.shard
        self._kernels = kernels
        self._dtype = activation_dtype
        self._after_layer = after_layer
        hidden, first = spec.hidden_size, spec.first_learned_position or 0
        self._embedding = weights.matrix("embedding", spec.vocab_size, hidden)
        rows = Cut(first + spec.max_length, 0, first + max_length)
        self._positions = weights.stacked({"positions": rows}, hidden)
        self._token_types = weights.stacked({"token_types": spec.token_types}, hidden)
        self._norm = load_norm(spec, weights, "embedding_norm")
        self._layers = [
            _Layer(spec, layer, kernels, replace(weights, layer=index))
            for index, layer in enumerate(spec.layers)
        ]
        self.pooling_head = PoolingHead(spec, weights)

    def __call__(
        self, tokens: Tensor, positions: Tensor, types: Tensor, spans: TextSpans
    ) -> Tensor:
        """Each token's last hidden state. `positions` are rows of the table."""
        extras = Extras(1.0, self._positions, positions)
        x = self._kernels.embed(tokens, self._embedding, self._dtype, 0, extras)
        typed = self._token_types.to(self._dtype).index_select(0, types)
        x = self._kernels.add_layer_norm(x, typed, self._norm)
        for layer in self._layers:
            x = layer(x, spans)
            self._after_layer()
        return x


class _Linear:
    def __init__(self, kernels: Kernels, weights: Weights, parts: dict[str, int], inputs: int):
        self._kernels = kernels
        matrices = weights.matrices(parts, inputs)
        biases = weights.stacked(parts, kind="bias").split([len(matrix) for matrix in matrices])
        self._parts = list(zip(matrices, biases, strict=True))

    def __call__(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        kernels = self._kernels
        project: Callable[..., Tensor]
        project = kernels.fused_product if len(x) <= kernels.fused_rows else kernels.product
        project = kernels.encoder_product or project
        outputs = [project(x, *part, activation=activation) for part in self._parts]
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


class _Layer:
    def __init__(self, model: ModelSpec, spec: LayerSpec, kernels: Kernels, weights: Weights):
        attention, mlp, hidden = spec.mixer, spec.feed_forward, model.hidden_size
        assert isinstance(attention, AttentionSpec) and isinstance(mlp, PlainMlpSpec)
        self._kernels = kernels
        self._head_size = attention.head_size
        self._heads = attention.heads
        self._activation = mlp.activation
        # A CPU's attention wants each of the three whole, and a GPU wants few launches.
        names = "query", "key", "value"
        groups = [(name,) for name in names] if kernels.fused_rows > 1 else [names]
        self._qkv = [_Linear(kernels, weights, dict.fromkeys(g, hidden), hidden) for g in groups]
        self._output = _Linear(kernels, weights, {"attention_output": hidden}, hidden)
        self._mixer_norm = load_norm(model, weights, "mixer_norm")
        self._up = _Linear(kernels, weights, {"up": mlp.width}, hidden)
        self._down = _Linear(kernels, weights, {"down": hidden}, mlp.width)
        self._feed_forward_norm = load_norm(model, weights, "feed_forward_norm")

    def __call__(self, x: Tensor, spans: TextSpans) -> Tensor:
        kernels, shape = self._kernels, (len(x), -1, self._heads, self._head_size)
        queries, keys, values = (one for qkv in self._qkv for one in qkv(x).view(shape).unbind(1))
        mixed = kernels.text_attention(queries, keys, values, spans).flatten(1)
        x = kernels.add_layer_norm(x, self._output(mixed), self._mixer_norm)
        added = self._down(self._up(x, self._activation))
        return kernels.add_layer_norm(x, added, self._feed_forward_norm)
