"""The attention block."""

import torch
from torch import Tensor

from inspan.core.spec import AttentionSpec, ModelSpec
from inspan.kernels.paged_cache import HeadExtras, LayerCache
from inspan.kernels.rope import Rope, split_heads
from inspan.kernels.suite import Kernels
from inspan.model.batch import Batch
from inspan.model.linear import Reader, Writer
from inspan.model.norms import load_norm, load_post_norm
from inspan.model.residual import Residual
from inspan.model.rotary import PositionTables
from inspan.model.weights import Weights


class PagedAttention:
    """Attention over the cache, without the projections around it."""

    def __init__(
        self,
        kernels: Kernels,
        kv_heads: int,  # those that this rank caches
        head_size: int,
        window: int,
        rope: Rope,
        fp8_scales: tuple[float, float] = (1.0, 1.0),
    ) -> None:
        self.kv_heads = kv_heads
        self.head_size = head_size
        self.window = window
        self._kernels = kernels
        self._rope = rope
        self._fp8_scales = fp8_scales

    def empty_cache(self, pages: int, page_size: int, dtype: torch.dtype) -> LayerCache:
        """Left unwritten, so that on a CPU the memory is taken only as pages fill."""
        shape = (pages, self.kv_heads, page_size, self.head_size)
        keys = torch.empty(shape, dtype=dtype, device=self._rope.table.device)
        scales = self._fp8_scales if dtype.itemsize == 1 else (1.0, 1.0)
        return LayerCache(keys, torch.empty_like(keys), *scales)

    def attend(
        self, qkv: Tensor, positions: Tensor, batch: Batch, cache: LayerCache, extras: HeadExtras
    ) -> Tensor:
        """[tokens, heads, head size]. `positions` are rows of the rope's tables."""
        places, layout = batch.places, batch.attention
        if self.window:
            assert batch.windowed
            places, layout = batch.windowed
        queries = self._kernels.rope_and_cache(qkv, positions, places, self._rope, cache)
        return self._kernels.attention(queries, cache, layout, extras)


class Attention(PagedAttention):
    def __init__(
        self,
        model: ModelSpec,
        spec: AttentionSpec,
        kernels: Kernels,
        weights: Weights,
        tables: PositionTables,
    ) -> None:
        hidden = model.hidden_size
        heads, kv_heads = weights.shard.heads(spec)
        queries, keys = heads.times(spec.head_size), kv_heads.times(spec.head_size)
        self._norm = load_norm(model, weights, "mixer_norm")
        parts = {"query": queries.times(1 + spec.output_gate), "key": keys, "value": keys}
        self._qkv = Reader.load(kernels, weights, parts, hidden, spec.qkv_bias)
        post_norm = load_post_norm(model, weights, "mixer_post_norm")
        self._output = Writer(
            kernels, weights, "attention_output", queries, hidden, spec.output_bias, post_norm
        )
        query_norm, key_norm = (
            load_norm(model, weights, part, spec.head_size) if spec.qk_norm else None
            for part in ("query_norm", "key_norm")
        )
        rope = Rope(
            tables.angles, query_norm, key_norm, tables.query_scales, tables.axes, spec.output_gate
        )
        self._sinks = weights.stacked({"sinks": heads}).float() if spec.sinks else None
        scales = weights.cache_scale("key") or 1.0, weights.cache_scale("value") or 1.0
        super().__init__(kernels, kv_heads.size, spec.head_size, spec.window, rope, scales)

    def __call__(
        self, stream: Residual, batch: Batch, cache: LayerCache, keep: Tensor | None
    ) -> None:
        """With `keep`, the stream goes on with only those tokens, once all are in the cache."""
        mixed = self._attend(stream, batch, cache) if self.kv_heads else stream.settled()[:, :0]
        self._output(mixed, stream, keep)

    def _attend(self, stream: Residual, batch: Batch, cache: LayerCache) -> Tensor:
        qkv = self._qkv(stream, self._norm)
        positions = batch.positions if batch.rope_positions is None else batch.rope_positions
        gates = split_heads(qkv, self._rope, cache)[1] if self._rope.gated else None
        return self.attend(qkv, positions, batch, cache, HeadExtras(gates, self._sinks)).flatten(1)
