"""The decoder that serves every family, or one rank's shard of it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
import torch
from torch import Tensor

from inspan.core.spec import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    GatedMlpSpec,
    ModelSpec,
    PlainMlpSpec,
)
from inspan.kernels.embed import Extras
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.attention import Attention
from inspan.model.blocks import Block, CachingBlock
from inspan.model.delta_net import DeltaNet
from inspan.model.experts import Mixture
from inspan.model.linear import Reader
from inspan.model.mlp import Mlp
from inspan.model.norms import load_norm
from inspan.model.residual import Residual
from inspan.model.sharding import Cut
from inspan.model.weights import Weights
from inspan.transport.links import Collectives

BLOCKS: dict[type, Callable[[ModelSpec, Any, Kernels, Weights], Block]] = {
    AttentionSpec: Attention,
    DeltaNetSpec: DeltaNet,
    GatedMlpSpec: Mlp,
    PlainMlpSpec: Mlp,
    ExpertsSpec: Mixture,
}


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

        served = msgspec.structs.replace(spec, max_length=max_length)
        self._blocks = [
            BLOCKS[type(block)](served, block, kernels, replace(weights, layer=index))
            for index in shard.layers(len(spec.layers))
            for block in spec.layers[index].blocks
        ]
        self.caching: list[CachingBlock] = [
            block for block in self._blocks if isinstance(block, CachingBlock)
        ]

        if shard.is_last:
            self._final_norm = load_norm(spec, weights, "final_norm")
            if spec.tied_embeddings:
                self._head = Reader(kernels, self._embedding)
            else:
                head = weights.matrix("head", self._vocabulary, spec.hidden_size)
                self._head = Reader(kernels, head)

    def run_layers(
        self, step: Step, links: Collectives | None, incoming: Tensor | None, keep: Tensor | None
    ) -> Residual:
        """Cache the step's tokens, and return the stream, of the tokens in `keep` if there is one.

        In a pipeline, a later stage takes the stream as `incoming`.
        """
        links = links if self.shard.ranks > 1 else None
        stream = Residual(self._embed(step, links) if incoming is None else incoming, links)
        last_caching: object = self.caching[-1]
        for block in self._blocks:
            if block is last_caching:  # past its cache, the other tokens matter to nobody
                stream.keep = keep
            block(stream, step)
            self._after_layer()
        return stream

    def logits(self, stream: Residual) -> Tensor:
        """Of this rank's share of the vocabulary."""
        logits = self._head(stream, self._final_norm)
        if (beyond := self._vocabulary.stop - self.spec.vocab_size) > 0:
            logits[:, -beyond:] = -math.inf
        return logits

    def _embed(self, step: Step, links: Collectives | None) -> Tensor:
        own = self._kernels.embed(
            step.tokens,
            self._embedding,
            self._activation_dtype,
            self._vocabulary.start,
            Extras(self._embedding_scale, self._position_table, step.positions),
        )
        total = links.all_reduce(own) if links else own
        if step.image_features:
            tokens, features = step.image_features
            total[tokens] = features
        return total
