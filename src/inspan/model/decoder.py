"""The decoder that serves every family, or one rank's shard of it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
import torch
from torch import Tensor

from inspan.core.model.spec import (
    AttentionSpec,
    BorrowedAttentionSpec,
    DeltaNetSpec,
    ExpertsBesideMlpSpec,
    ExpertsSpec,
    GatedMlpSpec,
    IndexedAttentionSpec,
    IndexedLatentSpec,
    LatentAttentionSpec,
    LayerInputSpec,
    MambaSpec,
    ModelSpec,
    NgramsSpec,
    PlainMlpSpec,
    StreamMixSpec,
    StreamScaleSpec,
)
from inspan.kernels.embed import Extras
from inspan.kernels.linear.low_rank import AdapterTiles
from inspan.kernels.norm import Norm
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.attention import Attention, BorrowedAttention, PagedAttention
from inspan.model.blocks import Block, CachingBlock
from inspan.model.delta_net import DeltaNet
from inspan.model.experts_beside_mlp import ExpertsBesideMlp
from inspan.model.indexed_attention import IndexedAttention
from inspan.model.indexed_latents import IndexedLatents
from inspan.model.latent_attention import LatentAttention
from inspan.model.layer_inputs import LayerEmbeddings, LayerInput
from inspan.model.linear import ColumnParallel
from inspan.model.mamba import Mamba
from inspan.model.mlp import Mlp
from inspan.model.moe import MoE
from inspan.model.ngrams import Ngrams
from inspan.model.norms import StreamScale, load_norm
from inspan.model.pooling_head import PoolingHead
from inspan.model.residual import Residual
from inspan.model.sharding import Cut
from inspan.model.streams import StreamMix, join_streams
from inspan.model.weights import Weights
from inspan.transport.links import Collectives

BLOCKS: dict[type, Callable[[ModelSpec, Any, Kernels, Weights], Block]] = {
    AttentionSpec: Attention,
    IndexedAttentionSpec: IndexedAttention,
    BorrowedAttentionSpec: BorrowedAttention,
    LatentAttentionSpec: LatentAttention,
    IndexedLatentSpec: IndexedLatents,
    DeltaNetSpec: DeltaNet,
    MambaSpec: Mamba,
    GatedMlpSpec: Mlp,
    PlainMlpSpec: Mlp,
    ExpertsSpec: MoE,
    ExpertsBesideMlpSpec: ExpertsBesideMlp,
    LayerInputSpec: LayerInput,
    StreamScaleSpec: StreamScale,
    StreamMixSpec: StreamMix,
    NgramsSpec: Ngrams,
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
        self.shared = weights.shared
        self.projections = weights.projections
        self._kernels = kernels
        self.activation_dtype = activation_dtype
        self._after_layer = after_layer
        self._borrowed_keys = spec.borrowed_keys
        self._embedded = self._vocabulary = own = shard.vocabulary(spec.vocab_size)
        self._embeds_alone = shard.whole_embedding and shard.is_first
        if self._embeds_alone:
            self._embedded = Cut(own.whole, 0, max(own.whole, own.stop))
        self._layer_embeddings = LayerEmbeddings.if_any(spec, kernels, weights)
        if shard.is_first or (shard.is_last and spec.tied_embeddings) or self._layer_embeddings:
            self._embedding = weights.matrix("embedding", self._embedded, spec.hidden_size)
        # Models were trained with the scale rounded, which in bfloat16 moves it by up to 0.4%.
        self._embedding_scale = torch.tensor(spec.embedding_scale, dtype=weights.dtype).item()
        self._position_table = None
        adds_positions = self._embeds_alone or (shard.is_first and shard.leads)
        if (first := spec.first_learned_position) is not None and adds_positions:
            rows = Cut(first + spec.max_length, first, first + max_length)
            self._position_table = weights.stacked({"positions": rows}, spec.hidden_size)

        served = msgspec.structs.replace(spec, max_length=max_length)
        self._layers = {
            index: [
                BLOCKS[type(block)](served, block, kernels, replace(weights, layer=index))
                for block in spec.layers[index].blocks
            ]
            for index in shard.layers(len(spec.layers))
        }
        blocks = [block for layer in self._layers.values() for block in layer]
        self.caching: list[CachingBlock] = [one for one in blocks if isinstance(one, CachingBlock)]
        for block in blocks:
            if isinstance(block, BorrowedAttention):
                lender = self._layers[block.lending_layer][0]
                assert isinstance(lender, PagedAttention)
                block.lender = lender
        *_, self._last_mixer = (layer[0] for layer in self._layers.values())

        if shard.is_last:
            self.final_norm = load_norm(spec, weights, "final_norm")
            self._final_mix = spec.final_mix and StreamMix(spec, spec.final_mix, kernels, weights)
            if spec.pooling:
                self.pooling_head = PoolingHead(spec, weights)
            elif spec.tied_embeddings:
                table = self._embedding
                head = table[own.start : own.stop] if self._embeds_alone else table
                self._head = ColumnParallel(kernels, head)
            else:
                head = weights.matrix("head", self._vocabulary, spec.hidden_size)
                self._head = ColumnParallel(kernels, head)

    def run_layers(
        self, step: Step, links: Collectives | None, incoming: Tensor | None, keep: Tensor | None
    ) -> Residual:
        """Cache the step's tokens, and return the stream, of the tokens in `keep` if there is one.

        In a pipeline, a later stage takes the stream as `incoming`.
        """
        deepstack: list[Tensor] = []
        embedded = None
        if incoming is None:
            incoming = embedded = self.embed(step.tokens, step.positions, links)
            if step.image_features:
                in_images, features = step.image_features
                incoming[in_images], *deepstack = features.split(self.spec.hidden_size, 1)
            if self.spec.streams > 1:
                incoming = incoming.repeat(1, self.spec.streams)
        stream = Residual(incoming, links)
        if self._borrowed_keys and not self.shard.is_first:
            stream.take_selection(self.spec.hidden_size)
        stream.adapters, stream.kept_adapters = (
            None if table is None else AdapterTiles(table)
            for table in (step.adapter_tiles, step.draw_adapter_tiles)
        )
        if self._layer_embeddings:
            if embedded is None:
                embedded = self.embed(step.tokens, step.positions, links)
            stream.layer_inputs = self._layer_embeddings(step, embedded)
        for index, layer in self._layers.items():
            for block in layer:
                if block is self._last_mixer:  # past it, the other tokens matter to nobody
                    stream.keep = keep
                block(stream, step)
            if stream.aside and (index in step.tapped or index + 1 not in self._layers):
                join_streams(self._kernels, stream, self.spec.streams)
            if index < len(deepstack):
                stream.settled()[in_images] += deepstack[index]
            if index in step.tapped:
                step.tapped[index] = stream.settled().clone()
            self._after_layer()
        if self._borrowed_keys and not self.shard.is_last:
            return stream.with_selection(self._borrowed_keys)
        return stream

    def logits(self, stream: Residual, norm: Norm | None = None) -> Tensor:
        """Of this rank's share of the vocabulary. A drafter may bring a final norm of its own."""
        if self._final_mix and stream.given is None:
            self._final_mix(stream)
        logits = self._head(stream, norm or self.final_norm)
        if cap := self.spec.logit_cap:
            logits.copy_(logits.float().div_(cap).tanh_().mul_(cap))
        if (beyond := self._vocabulary.stop - self.spec.vocab_size) > 0:
            logits[:, -beyond:] = -math.inf
        return logits

    def embed(self, tokens: Tensor, positions: Tensor, links: Collectives | None) -> Tensor:
        extras = Extras(self._embedding_scale, self._position_table, positions)
        first = self._embedded.start
        own = self._kernels.embed(tokens, self._embedding, self.activation_dtype, first, extras)
        return links.all_reduce(own) if links and not self._embeds_alone else own
