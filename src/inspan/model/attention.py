"""The attention blocks."""

from torch import Tensor

from inspan.core.model.spec import AttentionSpec, BorrowedAttentionSpec, ModelSpec
from inspan.core.protocol.pools import Full, Window
from inspan.kernels.attention.paged_cache import AttentionLayout, HeadExtras, LayerCache
from inspan.kernels.attention.rope import Rope, split_heads
from inspan.kernels.norm import Norm
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.blocks import CacheFormat, CachingBlock, PoolSpec, TensorSpec
from inspan.model.linear import ColumnParallel, RowParallel
from inspan.model.norms import load_joint_norm, load_norm, load_post_norm
from inspan.model.residual import Residual
from inspan.model.rotary import position_tables
from inspan.model.weights import Weights


class PagedAttention(CachingBlock):
    """Attention over the KV cache, without the projections around it."""

    def __init__(
        self,
        kernels: Kernels,
        kv_heads: int,  # those that this rank caches
        head_size: int,
        window: int,
        rope: Rope,
        fp8_scales: tuple[float, float] = (1.0, 1.0),
        heads: int = 0,  # of this rank's queries, if known
        always_causal: bool = False,
    ) -> None:
        shape = heads, kv_heads, head_size, window
        self.layout_key = PagedAttention, shape, rope.axes is None, always_causal
        self._always_causal = always_causal
        self._heads = heads
        self._kv_heads = kv_heads
        self._head_size = head_size
        self._window = window
        self._kernels = kernels
        self._rope = rope
        self._fp8_scales = fp8_scales

    def pool(self, form: CacheFormat) -> PoolSpec:
        page = TensorSpec((self._kv_heads, form.page_size, self._head_size), form.dtype)
        return PoolSpec(Window(self._window) if self._window else Full(), (page, page))

    def bind(self, tensors: list[Tensor]) -> None:
        keys, values = tensors
        self._cache = LayerCache(keys, values, *(self._fp8_scales if keys.itemsize == 1 else ()))

    def lay_out(self, step: Step, page_table: Tensor, form: CacheFormat) -> AttentionLayout:
        kernels, positions = self._kernels, step.positions
        mapping = kernels.map_slots(step, page_table, form.page_size)
        layout = AttentionLayout(step.rows, page_table, mapping, positions, self._window)
        if step.rope_shifts is not None and self._rope.axes is not None:
            layout.rope_positions = positions[:, None] + step.rope_shifts
        if step.lookahead is not None and not self._always_causal:
            layout.visible_ends = positions + step.lookahead + 1
        if self._kv_heads:
            layout.work_lists = kernels.plan_attention(
                step,
                self._cache,
                form.activation_dtype,
                self._window,
                form.processors,
                self._heads,
                form.drafts,
            )
        return layout

    def attend(self, qkv: Tensor, positions: Tensor, step: Step, extras: HeadExtras) -> Tensor:
        """[tokens, heads, head size]. `positions` are rows of the rope's tables."""
        kernels, layout, cache = self._kernels, step.layouts[self.layout_key], self._cache
        if kernels.rope_and_attend:
            return kernels.rope_and_attend(qkv, positions, self._rope, cache, layout, extras)
        queries = kernels.rope_and_cache(qkv, positions, layout.slot_mapping, self._rope, cache)
        return kernels.attention(queries, cache, layout, extras)

    def lend(self, queries: Tensor, norm: Norm | None, step: Step) -> Tensor:
        """As `attend`, for a later block's queries, once the step's keys are in the cache."""
        kernels, layout, cache = self._kernels, step.layouts[self.layout_key], self._cache
        rope = self._rope._replace(query_norm=norm, queries_only=True)
        positions = layout.rope_positions
        queries = kernels.rope_and_cache(queries, positions, layout.slot_mapping, rope, cache)
        return kernels.attention(queries, cache, layout, HeadExtras())


class Attention(PagedAttention):
    def __init__(
        self, model: ModelSpec, spec: AttentionSpec, kernels: Kernels, weights: Weights
    ) -> None:
        hidden = model.hidden_size
        if spec not in weights.shared:
            weights.shared[spec] = position_tables(spec, model.max_length, weights.device)
        tables = weights.shared[spec]
        heads, kv_heads = weights.shard.heads(spec)
        queries, keys = heads.times(spec.head_size), kv_heads.times(spec.head_size)
        self._norm = load_norm(model, weights, "mixer_norm")
        value = "key_as_value" if spec.keys_as_values else "value"
        parts = {"query": queries.times(1 + spec.output_gate), "key": keys, value: keys}
        self._qkv = ColumnParallel.load(
            kernels, weights, parts, spec.inputs or hidden, spec.qkv_bias
        )
        post_norm = load_post_norm(model, weights, "mixer_post_norm")
        self._output = RowParallel(
            kernels, weights, "attention_output", queries, hidden, spec.output_bias, post_norm
        )
        query_norm, key_norm = (
            load_norm(model, weights, part, spec.head_size) if spec.qk_norm else None
            for part in ("query_norm", "key_norm")
        )
        rope = Rope(
            tables.angles, query_norm, key_norm, tables.query_scales, tables.axes, spec.output_gate
        )._replace(norms_values=spec.value_norm)
        self._joint_norm = load_joint_norm(model, spec, weights) if spec.joint_qk_norm else None
        self._sinks = weights.stacked({"sinks": heads}).float() if spec.sinks else None
        scales = weights.cache_scale("key") or 1.0, weights.cache_scale("value") or 1.0
        super().__init__(
            kernels,
            kv_heads.size,
            spec.head_size,
            spec.window,
            rope,
            scales,
            heads.size,
            spec.always_causal,
        )

    def __call__(self, stream: Residual, step: Step) -> None:
        qkv = self._projected(stream)
        mixed = self._attend(qkv, step) if self._kv_heads else qkv
        self._output(mixed, stream)

    def cache_only(self, stream: Residual, step: Step) -> None:
        """Store the tokens' keys and values, and leave the stream as it is."""
        qkv = self._projected(stream)
        if self._kv_heads:
            layout = step.layouts[self.layout_key]
            self._kernels.rope_and_cache(
                qkv, layout.rope_positions, layout.slot_mapping, self._rope, self._cache
            )

    def _projected(self, stream: Residual) -> Tensor:
        qkv = self._qkv(stream, self._norm) if self._kv_heads else stream.settled()[:, :0]
        if self._joint_norm:  # a rank without heads joins the sum too
            over_ranks = stream.over_ranks if stream.links else None
            self._kernels.joint_norm(qkv, self._joint_norm, over_ranks)
        return qkv

    def _attend(self, qkv: Tensor, step: Step) -> Tensor:
        positions = step.layouts[self.layout_key].rope_positions
        gates = split_heads(qkv, self._rope, self._cache)[1] if self._rope.gated else None
        return self.attend(qkv, positions, step, HeadExtras(gates, self._sinks)).flatten(1)


class BorrowedAttention:
    """It caches nothing. The decoder gives it its lender, which must be on the same stage."""

    lender: PagedAttention

    def __init__(
        self, model: ModelSpec, spec: BorrowedAttentionSpec, kernels: Kernels, weights: Weights
    ) -> None:
        hidden, like = model.hidden_size, spec.attention
        queries = weights.shard.heads(like)[0].times(like.head_size)
        self.lending_layer = spec.lender
        self._has_heads = bool(queries.size)
        self._norm = load_norm(model, weights, "mixer_norm")
        self._query = ColumnParallel.load(
            kernels, weights, {"query": queries}, hidden, like.qkv_bias
        )
        self._query_norm = (
            load_norm(model, weights, "query_norm", like.head_size) if like.qk_norm else None
        )
        post_norm = load_post_norm(model, weights, "mixer_post_norm")
        self._output = RowParallel(
            kernels, weights, "attention_output", queries, hidden, like.output_bias, post_norm
        )

    def __call__(self, stream: Residual, step: Step) -> None:
        if self._has_heads:
            queries = self._query(stream, self._norm)
            mixed = self.lender.lend(queries, self._query_norm, step).flatten(1)
        else:
            mixed = stream.settled()[:, :0]
        self._output(mixed, stream)
