"""The decoder that serves every family."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from inspan.core.spec import ModelSpec
from inspan.kernels.norm import Norm
from inspan.kernels.paged_cache import LayerCache
from inspan.kernels.suite import Kernels
from inspan.model.attention import Attention
from inspan.model.batch import Batch
from inspan.model.linear import Linear
from inspan.model.mlp import GatedMlp
from inspan.model.residual import Residual
from inspan.model.rotary import rotary_table
from inspan.model.weights import Weights


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        kernels: Kernels,
        weights: Weights,
        max_length: int,
        activation_dtype: torch.dtype,
    ) -> None:
        self._kernels = kernels
        self._activation_dtype = activation_dtype
        self._embedding = weights.stacked({"embedding": spec.vocab_size}, spec.hidden_size)
        self._layers: list[tuple[Attention, GatedMlp]] = []
        shared_table = functools.cache(rotary_table)
        for index, layer in enumerate(spec.layers):
            own = replace(weights, layer=index)
            table = shared_table(layer.mixer.rope, layer.mixer.head_size, max_length, own.device)
            mixer = Attention(spec, layer.mixer, kernels, own, table)
            self._layers.append((mixer, GatedMlp(spec, layer.feed_forward, kernels, own)))
        self._final_norm = Norm(weights.stacked({"final_norm": spec.hidden_size}), spec.norm_eps)
        head = self._embedding
        if not spec.tied_embeddings:
            head = weights.stacked({"head": spec.vocab_size}, spec.hidden_size)
        self._head = Linear(kernels, head)

    def __call__(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        """Cache the batch's tokens, and return the logits of the scored ones."""
        stream = Residual(
            self._kernels.embed(
                batch.sources, batch.last_tokens, self._embedding, self._activation_dtype
            )
        )
        for (mixer, feed_forward), cache in zip(self._layers, caches, strict=True):
            mixer(stream, batch, cache, keep=batch.scored if cache is caches[-1] else None)
            feed_forward(stream)
        return self._head.read(stream, self._final_norm)
