"""Gemma 4's assistant: a few narrow layers that have only queries, over the target's cache."""

import math
from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from inspan.core.model.spec import BorrowedAttentionSpec, ModelSpec
from inspan.kernels.attention.paged_cache import AttentionLayout
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.attention import BorrowedAttention, PagedAttention
from inspan.model.blocks import Block, CacheFormat, PoolSpec
from inspan.model.decoder import BLOCKS, Decoder
from inspan.model.drafters.base import Drafter, Pick, Seen
from inspan.model.linear import ColumnParallel, project
from inspan.model.norms import load_norm
from inspan.model.residual import Residual
from inspan.model.rotary import position_tables
from inspan.model.weights import Weights
from inspan.transport.links import Collectives


class AssistantLayers(Drafter):
    reads_draws = True
    lag = 1

    def __init__(
        self, spec: ModelSpec, target: Decoder, kernels: Kernels, weights: Weights
    ) -> None:
        hidden, wide = spec.hidden_size, target.spec.hidden_size
        self.taps = (len(target.spec.layers) - 1,)
        self._target = target
        self._kernels = kernels
        self._input = weights.matrix("assistant_input", hidden, 2 * wide)
        self._output = weights.matrix("assistant_output", wide, hidden)
        self._blocks: list[Block] = []
        readers: dict[BorrowedAttentionSpec, _Reader] = {}
        for index, layer in enumerate(spec.layers):
            its, mixer = replace(weights, layer=index), layer.mixer
            blocks = [BLOCKS[type(block)](spec, block, kernels, its) for block in layer.blocks]
            assert isinstance(mixer, BorrowedAttentionSpec)
            assert isinstance(blocks[0], BorrowedAttention)
            if mixer not in readers:
                readers[mixer] = _Reader(spec.max_length, mixer, target, kernels, weights)
            blocks[0].lender = readers[mixer]
            self._blocks += blocks
        self.caching = self._readers = list(readers.values())
        self._final_norm = load_norm(spec, weights, "final_norm")
        share = weights.shard.vocabulary(spec.vocab_size)
        head = weights.matrix("embedding" if spec.tied_embeddings else "head", share, hidden)
        self._head = ColumnParallel(kernels, head)
        self._padding = share.stop - spec.vocab_size

    def open_slots(self, count: int) -> None:
        weight = self._target.final_norm.weight
        self._states = weight.new_zeros(count + 1, len(weight), dtype=self._target.activation_dtype)
        self._last_cached = weight.new_zeros(count + 1, dtype=torch.int32)
        for reader in self._readers:
            reader.last_cached = self._last_cached

    def absorb(self, step: Step, seen: Seen, links: Collectives | None) -> None:
        assert seen.newest is not None
        slots, newest = step.row_slots, seen.streams[0].index_select(0, seen.newest)
        self._states[slots] = self._kernels.add_norm(newest, None, self._target.final_norm)
        self._last_cached[slots] = step.positions.index_select(0, seen.newest)

    def draft(self, step: Step, pick: Pick, links: Collectives | None) -> Tensor:
        kernels, embedded = self._kernels, self._target.embed(step.tokens, step.positions, links)
        both = torch.cat([embedded, self._states[step.slots]], dim=1)
        stream = Residual(project(kernels, both, self._input), links)
        for block in self._blocks:
            block(stream, step)
        normed = stream.normed(self._final_norm, kernels)
        self._states[step.slots] = project(kernels, normed, self._output)
        logits = self._head(stream, self._final_norm)
        if self._padding > 0:
            logits[:, -self._padding :] = -math.inf
        return pick(logits)


class _Reader(PagedAttention):
    """The cache of one of the target's layers, as the newest token sees it.

    Every draft looks from there. That token has no key yet, so the kernels are told of the one
    before it, and of a window that is one shorter: a key further back may have lost its page.
    """

    last_cached: Tensor  # each slot's position

    def __init__(
        self,
        length: int,
        spec: BorrowedAttentionSpec,
        target: Decoder,
        kernels: Kernels,
        weights: Weights,
    ) -> None:
        own, theirs = spec.attention, target.spec.layers[spec.lender].mixer
        alike = msgspec.structs.replace(theirs, rope=own.rope)  # nearly always the target's tables
        if alike not in weights.shared:
            weights.shared[alike] = position_tables(own, length, weights.device)
        tables, (heads, kv_heads) = weights.shared[alike], weights.shard.heads(own)
        lender = target.caching[spec.lender]  # the layers that cache come first
        assert isinstance(lender, PagedAttention)
        rope = lender._rope._replace(table=tables.angles)
        window = own.window and max(own.window - 1, 1)
        super().__init__(kernels, kv_heads.size, own.head_size, window, rope, heads=heads.size)
        self.layout_key = _Reader, self.layout_key
        self._lender, self._length = lender, length

    def pool(self, form: CacheFormat) -> PoolSpec:
        return PoolSpec(self._lender.pool(form).keeps, ())

    def bind(self, tensors: list[Tensor]) -> None:
        """The target's blocks are bound first."""
        self._cache = self._lender._cache

    def lay_out(self, step: Step, page_table: Tensor, form: CacheFormat) -> AttentionLayout:
        # Padding, and the made-up rows of a warm-up, have no position of their own in the slots.
        positions = torch.minimum(self.last_cached[step.slots], step.positions).clamp_(min=0)
        rows = step.rows.clone()
        rows[:, 3] = positions.index_select(0, rows[:, 0]) * (rows[:, 1] > 0)
        layout = super().lay_out(replace(step, rows=rows, positions=positions), page_table, form)
        return replace(layout, rope_positions=(positions + 1).clamp_(max=self._length - 1))
