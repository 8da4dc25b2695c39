"""Attention over the keys that an indexer selects."""

from torch import Tensor

from inspan.core.model.spec import IndexedAttentionSpec, ModelSpec
from inspan.kernels.attention.paged_cache import AttentionLayout, HeadExtras
from inspan.kernels.attention.rope import split_heads
from inspan.kernels.indexed.layout import IndexedLayout, tokens_apart
from inspan.kernels.indexed.store import IndexRope
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.attention import Attention
from inspan.model.blocks import CacheFormat, PoolSpec, TensorSpec
from inspan.model.indexer import Indexer
from inspan.model.linear import ColumnParallel
from inspan.model.norms import load_norm
from inspan.model.residual import Residual
from inspan.model.weights import Weights


class IndexedAttention(Attention):
    """Its pages hold one token's heads after another's, so they are also pages of one token."""

    def __init__(
        self, model: ModelSpec, spec: IndexedAttentionSpec, kernels: Kernels, weights: Weights
    ) -> None:
        super().__init__(model, spec, kernels, weights)
        self._index = index = spec.indexer
        self.layout_key = self.layout_key, index
        parts = {"index_inputs": (index.heads + 1) * index.size}
        self._index_inputs = ColumnParallel.load(kernels, weights, parts, model.hidden_size, False)
        key_norm, query_norm = (
            load_norm(model, weights, f"index_{part}_norm", index.size) for part in ("key", "query")
        )
        table, axes = self._rope.table, self._rope.axes
        rope = IndexRope(table, index.interleaved, key_norm, query_norm, axes, index.group)
        self._indexer = Indexer(index, kernels, rope)

    def pool(self, form: CacheFormat) -> PoolSpec:
        page = TensorSpec((form.page_size, self._kv_heads, 1, self._head_size), form.dtype)
        return PoolSpec(super().pool(form).keeps, (page, page, *self._indexer.tensors(form)))

    def bind(self, tensors: list[Tensor]) -> None:
        super().bind([tensor.flatten(0, 1) for tensor in tensors[:2]])
        self._indexer.bind(tensors[2:])

    def lay_out(self, step: Step, page_table: Tensor, form: CacheFormat) -> IndexedLayout:
        kernels, apart, work = self._kernels, tokens_apart(step, self._index), None
        mapping = kernels.map_slots(step, page_table, form.page_size)
        own = AttentionLayout(step.rows, page_table, mapping, step.positions)
        if step.rope_shifts is not None:
            own.rope_positions = step.positions[:, None] + step.rope_shifts
        if self._kv_heads:
            dtype = form.activation_dtype
            work = kernels.plan_attention(apart, self._cache, dtype, 0, form.processors, 0, 0)
        return IndexedLayout.of(own, step, apart, work)

    def __call__(self, stream: Residual, step: Step) -> None:
        mixed = self._read(stream, step) if self._kv_heads else stream.settled()[:, :0]
        self._output(mixed, stream)

    def cache_only(self, stream: Residual, step: Step) -> None:
        super().cache_only(stream, step)
        if self._kv_heads:
            self._store_index(stream, step.layouts[self.layout_key])

    def _read(self, stream: Residual, step: Step) -> Tensor:
        kernels, layout, cache = self._kernels, step.layouts[self.layout_key], self._cache
        selection = self._indexer.select(self._store_index(stream, layout), None, layout)
        qkv = self._projected(stream)
        gates = split_heads(qkv, self._rope, cache)[1]
        positions, mapping = layout.rope_positions, layout.slot_mapping
        queries = kernels.rope_and_cache(qkv, positions, mapping, self._rope, cache)
        mixed = kernels.attention(queries, cache, layout.over(selection), HeadExtras(gates))
        return mixed.flatten(1)

    def _store_index(self, stream: Residual, layout: IndexedLayout) -> Tensor:
        inputs, size = self._index_inputs(stream, self._norm), self._index.size
        return self._indexer.store(inputs[:, :-size], inputs[:, -size:], layout)
