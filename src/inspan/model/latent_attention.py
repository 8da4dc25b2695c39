"""The latent attention block.

A head's key and value are linear in a token's latent. So the key's matrix is applied to the query
and the value's to the result, and attention reads the cached latents as they are.
"""

import torch
from torch import Tensor

from inspan.core.model.spec import LatentAttentionSpec, ModelSpec
from inspan.core.protocol.pools import Full
from inspan.kernels.attention.paged_cache import AttentionLayout
from inspan.kernels.latent.store import LatentRope
from inspan.kernels.norm import Norm
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.blocks import CacheFormat, CachingBlock, PoolSpec, TensorSpec
from inspan.model.linear import ColumnParallel, RowParallel
from inspan.model.norms import load_norm
from inspan.model.residual import Residual
from inspan.model.rotary import rotary_table
from inspan.model.weights import Parts, Weights

_NOTHING: Parts = {}


class LatentAttention(CachingBlock):
    """Ranks split the heads, and each caches the whole latent."""

    def __init__(
        self,
        model: ModelSpec,
        spec: LatentAttentionSpec,
        kernels: Kernels,
        weights: Weights,
        beside_queries: Parts = _NOTHING,
        beside_keys: Parts = _NOTHING,
    ) -> None:
        """Further parts may share the products that make the queries and the keys."""
        hidden, shard = model.hidden_size, weights.shard
        heads = shard.part(spec.heads)
        self.layout_key = LatentAttention, heads.size
        self._spec, self._kernels, self._heads = spec, kernels, heads.size
        self._key_size = spec.latent_size + spec.rotary_size
        if (turning := (spec.rope, spec.rotary_size)) not in weights.shared:
            weights.shared[turning] = rotary_table(*turning, model.max_length, weights.device)

        def norm(part: str, size: int) -> Norm:
            return load_norm(model, weights, part, size)._replace(eps=spec.norm_eps)

        self._norm = load_norm(model, weights, "mixer_norm")
        queries = heads.times(spec.plain_size + spec.rotary_size)
        first: Parts = {"query_down": spec.query_rank} if spec.query_rank else {"query": queries}
        parts = {**first, "latent_down": self._key_size, **beside_keys}
        self._down = ColumnParallel.load(kernels, weights, parts, hidden, bias=False)
        if spec.query_rank:
            self._query_norm = norm("query_norm", spec.query_rank)
            parts = {"query_up": queries, **beside_queries}
            self._query_up = ColumnParallel.load(kernels, weights, parts, spec.query_rank, False)
        latent_norm = norm("latent_norm", spec.latent_size)
        self._rope = LatentRope(weights.shared[turning], spec.interleaved, latent_norm)
        # Unpacked if it is stored quantised, since the keys' part is used transposed.
        rows = spec.plain_size + spec.value_size
        up = weights.stacked({"latent_up": heads.times(rows)}, spec.latent_size)
        up = up.view(heads.size, rows, spec.latent_size)
        self._key_up, self._value_up = up[:, : spec.plain_size], up[:, spec.plain_size :].mT
        values = heads.times(spec.value_size)
        self._output = RowParallel(kernels, weights, "attention_output", values, hidden, bias=False)

    def pool(self, form: CacheFormat) -> PoolSpec:
        page = form.page_size, self._key_size if self._heads else 0
        return PoolSpec(Full(), (TensorSpec(page, form.dtype),))

    def bind(self, tensors: list[Tensor]) -> None:
        (self._cache,) = tensors

    def lay_out(self, step: Step, page_table: Tensor, form: CacheFormat) -> AttentionLayout:
        mapping = self._kernels.map_slots(step, page_table, form.page_size)
        layout = AttentionLayout(step.rows, page_table, mapping, step.positions)
        if self._heads:
            layout.work_lists = self._kernels.plan_latents(
                step, self._heads, form.activation_dtype, form.processors
            )
        return layout

    def __call__(self, stream: Residual, step: Step) -> None:
        mixed = self._attend(stream, step) if self._heads else stream.settled()[:, :0]
        self._output(mixed, stream)

    def cache_only(self, stream: Residual, step: Step) -> None:
        """Store the tokens' latents, and leave the stream as it is."""
        if self._heads:
            self._store(stream, step.layouts[self.layout_key])

    def _attend(self, stream: Residual, step: Step) -> Tensor:
        layout = step.layouts[self.layout_key]
        absorbed, rotary, _, _ = self._store(stream, layout)
        return self._read(absorbed, rotary, self._cache, layout)

    def _read(
        self, absorbed: Tensor, rotary: Tensor, cache: Tensor, layout: AttentionLayout
    ) -> Tensor:
        scale = self._spec.score_scale
        latents = self._kernels.latent_attention(absorbed, rotary, cache, layout, scale)
        return _by_head(latents, self._value_up).flatten(1)

    def _store(self, stream: Residual, layout: AttentionLayout) -> tuple[Tensor, ...]:
        """Returns the queries' two parts, and what was made beside them and beside the keys."""
        sizes = [self._spec.plain_size, self._spec.rotary_size]
        width = self._heads * sum(sizes)
        edges = [first := self._spec.query_rank or width, first + self._key_size]
        queries, keys, beside_keys = self._down(stream, self._norm).tensor_split(edges, 1)
        if self._spec.query_rank:
            # By way of one dimension, or a single row would keep the stride of the whole.
            packed = queries.flatten().view(queries.shape)
            queries = self._query_up(Residual(packed, adapters=stream.adapters), self._query_norm)
        plain, rotary = torch.split(queries[:, :width].view(len(keys), self._heads, -1), sizes, 2)
        absorbed = _by_head(plain, self._key_up)
        rotary = self._kernels.store_latents(rotary, keys, layout, self._rope, self._cache)
        return absorbed, rotary, queries[:, width:], beside_keys


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[tokens, heads, inputs] times [heads, inputs, outputs]."""
    return torch.bmm(x.transpose(0, 1), matrices.to(x.dtype)).transpose(0, 1)
