"""The attention block."""

from torch import Tensor

from inspan.core.spec import AttentionSpec, ModelSpec
from inspan.kernels.norm import Norm
from inspan.kernels.paged_cache import LayerCache
from inspan.kernels.rope import Rope
from inspan.kernels.suite import Kernels
from inspan.model.batch import Batch
from inspan.model.linear import Linear
from inspan.model.residual import Residual
from inspan.model.weights import Weights


class Attention:
    def __init__(
        self,
        model: ModelSpec,
        spec: AttentionSpec,
        kernels: Kernels,
        weights: Weights,
        rotary_table: Tensor,
    ) -> None:
        hidden, eps = model.hidden_size, model.norm_eps
        query_width, kv_width = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        parts = {"query": query_width, "key": kv_width, "value": kv_width}
        self._kernels = kernels
        self._norm = Norm(weights.stacked({"mixer_norm": hidden}), eps)
        self._qkv = Linear.load(kernels, weights, parts, hidden, spec.qkv_bias)
        self._output = Linear.load(
            kernels, weights, {"attention_output": hidden}, query_width, spec.output_bias
        )
        query_norm, key_norm = (
            Norm(weights.stacked({part: spec.head_size}), eps) if spec.qk_norm else None
            for part in ("query_norm", "key_norm")
        )
        self._rope = Rope(rotary_table, query_norm, key_norm)

    def __call__(
        self, stream: Residual, batch: Batch, cache: LayerCache, keep: Tensor | None
    ) -> None:
        """With `keep`, the stream goes on with only those tokens, once all are in the cache."""
        kernels = self._kernels
        qkv = self._qkv.read(stream, self._norm)
        queries = kernels.rope_and_cache(qkv, batch.positions, batch.places, self._rope, cache)
        mixed = kernels.attention(queries, cache, batch.attention).flatten(1)
        if keep is not None:
            mixed, stream.total = mixed.index_select(0, keep), stream.total.index_select(0, keep)
        self._output.write(mixed, stream)
