"""Latent attention over the keys that an indexer selects."""

from torch import Tensor

from inspan.core.model.spec import IndexedLatentSpec, ModelSpec
from inspan.kernels.attention.paged_cache import AttentionLayout
from inspan.kernels.indexed.layout import IndexedLayout, tokens_apart
from inspan.kernels.indexed.store import IndexRope
from inspan.kernels.norm import Norm
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.blocks import CacheFormat, PoolSpec
from inspan.model.indexer import Indexer
from inspan.model.latent_attention import LatentAttention
from inspan.model.residual import Residual
from inspan.model.weights import Weights

_MOST_CUT_TOKENS = 512  # more fill any card, and their partial results would take gigabytes


class IndexedLatents(LatentAttention):
    """The selection goes on with the stream, for the layers that have no indexer."""

    def __init__(
        self, model: ModelSpec, spec: IndexedLatentSpec, kernels: Kernels, weights: Weights
    ) -> None:
        self._index = index = spec.indexer
        self._indexer = None
        if spec.borrows_selection:
            super().__init__(model, spec, kernels, weights)
        else:
            beside_queries = {"index_query": index.heads * index.size}
            beside_keys = {"index_key": index.size, "index_weights": index.heads}
            super().__init__(model, spec, kernels, weights, beside_queries, beside_keys)
            part = {"index_key_norm": index.size}
            norm = Norm(
                weights.stacked(part), spec.norm_eps, bias=weights.stacked(part, kind="bias")
            )
            rope = IndexRope(self._rope.table, index.interleaved, norm)
            self._indexer = Indexer(index, kernels, rope)
        self.layout_key = self.layout_key, index

    def pool(self, form: CacheFormat) -> PoolSpec:
        keeps, tensors = super().pool(form)
        return PoolSpec(keeps, tensors + (self._indexer.tensors(form) if self._indexer else ()))

    def bind(self, tensors: list[Tensor]) -> None:
        super().bind(tensors[:1])
        if self._indexer:
            self._indexer.bind(tensors[1:])

    def lay_out(self, step: Step, page_table: Tensor, form: CacheFormat) -> IndexedLayout:
        kernels, apart, work = self._kernels, tokens_apart(step, self._index), None
        mapping = kernels.map_slots(step, page_table, form.page_size)
        if self._heads:
            processors = form.processors if len(mapping) <= _MOST_CUT_TOKENS else 0
            work = kernels.plan_latents(apart, self._heads, form.activation_dtype, processors)
        own = AttentionLayout(step.rows, page_table, mapping, step.positions)
        return IndexedLayout.of(own, step, apart, work)

    def cache_only(self, stream: Residual, step: Step) -> None:
        if self._heads:
            self._store_all(stream, step.layouts[self.layout_key])

    def _attend(self, stream: Residual, step: Step) -> Tensor:
        layout: IndexedLayout = step.layouts[self.layout_key]
        absorbed, rotary, queries, weights = self._store_all(stream, layout)
        if self._indexer:
            stream.selection = self._indexer.select(queries, weights, layout)
        assert stream.selection is not None
        cache = self._cache.view(-1, 1, self._key_size)
        return self._read(absorbed, rotary, cache, layout.over(stream.selection))

    def _store_all(
        self, stream: Residual, layout: IndexedLayout
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the queries' two parts, and the indexer's queries and their weights."""
        absorbed, rotary, queries, beside_keys = self._store(stream, layout)
        keys, weights = beside_keys[:, : self._index.size], beside_keys[:, self._index.size :]
        if self._indexer:
            queries = self._indexer.store(queries, keys, layout)
        return absorbed, rotary, queries, weights
