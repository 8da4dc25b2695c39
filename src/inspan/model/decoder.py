"""The decoder that serves every family, or one rank's shard of it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from inspan.core.spec import DeltaNetSpec, ExpertsSpec, LayerSpec, ModelSpec
from inspan.kernels.embed import Extras
from inspan.kernels.paged_cache import LayerCache
from inspan.kernels.recurrent_state import LayerState
from inspan.kernels.suite import Kernels
from inspan.model.attention import Attention
from inspan.model.batch import Batch
from inspan.model.delta_net import DeltaNet
from inspan.model.experts import Mixture
from inspan.model.linear import Reader
from inspan.model.mlp import Mlp
from inspan.model.norms import load_norm
from inspan.model.residual import Residual
from inspan.model.rotary import position_tables
from inspan.model.sharding import Cut
from inspan.model.weights import Weights
from inspan.transport.links import Collectives


class Decoder:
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
        self.shard = shard = weights.shard
        self._kernels = kernels
        self._activation_dtype = activation_dtype
        self._after_layer = after_layer
        self._vocabulary = shard.vocabulary(spec.vocab_size)
        if shard.is_first or (shard.is_last and spec.tied_embeddings):
            self._embedding = weights.matrix("embedding", self._vocabulary, spec.hidden_size)
        # Models were trained with the scale rounded, which in bfloat16 moves it by up to 0.4%.
        self._embedding_scale = torch.tensor(spec.embedding_scale, dtype=weights.dtype).item()
        self._position_table = None
        if (first := spec.first_learned_position) is not None and shard.is_first and shard.leads:
            rows = Cut(first + spec.max_length, first, first + max_length)
            self._position_table = weights.stacked({"positions": rows}, spec.hidden_size)

        self.mixers: list[Attention | DeltaNet] = []
        self._feed_forwards: list[Callable[[Residual], None]] = []
        shared_tables = functools.cache(position_tables)
        for index in shard.layers(len(spec.layers)):
            layer, own = spec.layers[index], replace(weights, layer=index)
            if isinstance(layer.mixer, DeltaNetSpec):
                self.mixers.append(DeltaNet(spec, layer.mixer, kernels, own))
            else:
                tables = shared_tables(layer.mixer, max_length, own.device)
                self.mixers.append(Attention(spec, layer.mixer, kernels, own, tables))
            self._feed_forwards.append(_feed_forward(spec, layer, kernels, own))

        if shard.is_last:
            self._final_norm = load_norm(spec, weights, "final_norm")
            if spec.tied_embeddings:
                self._head = Reader(kernels, self._embedding)
            else:
                head = weights.matrix("head", self._vocabulary, spec.hidden_size)
                self._head = Reader(kernels, head)

    def __call__(
        self,
        batch: Batch,
        caches: Sequence[LayerCache | LayerState],
        links: Collectives | None = None,
        incoming: Tensor | None = None,
    ) -> Tensor:
        """Cache the batch's tokens, and return the logits of the scored ones.

        In a pipeline, a stage takes the stream as `incoming` and all but the last return it.
        """
        stream = self.run_layers(batch, caches, links, incoming)
        return self.logits(stream, links) if self.shard.is_last else stream.settled()

    def run_layers(
        self,
        batch: Batch,
        caches: Sequence[Any],  # each of the kind that its layer takes
        links: Collectives | None,
        incoming: Tensor | None,
    ) -> Residual:
        links = links if self.shard.ranks > 1 else None
        total = self._embed(batch, links) if incoming is None else incoming
        stream = Residual(total, links, places=batch.places)
        for mixer, feed_forward, cache in zip(
            self.mixers, self._feed_forwards, caches, strict=True
        ):
            is_final = self.shard.is_last and cache is caches[-1]
            mixer(stream, batch, cache, keep=batch.scored if is_final else None)
            feed_forward(stream)
            self._after_layer()
        return stream

    def logits(self, stream: Residual, links: Collectives | None) -> Tensor:
        logits = self._head(stream, self._final_norm)
        if links is None or self.shard.ranks == 1:
            return logits
        return links.all_gather(logits).transpose(0, 1).flatten(1)[:, : self.spec.vocab_size]

    def _embed(self, batch: Batch, links: Collectives | None) -> Tensor:
        own = self._kernels.embed(
            batch.sources,
            batch.last_tokens,
            self._embedding,
            self._activation_dtype,
            self._vocabulary.start,
            Extras(self._embedding_scale, self._position_table, batch.positions),
        )
        total = links.all_reduce(own) if links else own
        if batch.image_features:
            tokens, features = batch.image_features
            total[tokens] = features
        return total


def _feed_forward(
    model: ModelSpec, layer: LayerSpec, kernels: Kernels, weights: Weights
) -> Callable[[Residual], None]:
    if isinstance(layer.feed_forward, ExpertsSpec):
        return Mixture(model, layer.feed_forward, kernels, weights)
    return Mlp(model, layer.feed_forward, kernels, weights)
