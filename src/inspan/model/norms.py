"""Loading a norm of the model's kind, and the block that only scales."""

from dataclasses import replace

from inspan.core.model.spec import AttentionSpec, ModelSpec, StreamScaleSpec
from inspan.kernels.joint_norm import JointNorm
from inspan.kernels.norm import Norm
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.residual import Residual
from inspan.model.weights import Weights


def load_norm(model: ModelSpec, weights: Weights, part: str, size: int | None = None) -> Norm:
    """Without a `size`, it spans all streams. Of several, a mix applies it for the next block."""
    rows = {part: size or model.stream_width}
    bias = weights.stacked(rows, kind="bias") if model.norm == "layer" else None
    return Norm(weights.stacked(rows), model.norm_eps, model.norm == "rms_plus_one", bias)


def load_joint_norm(model: ModelSpec, spec: AttentionSpec, weights: Weights) -> JointNorm:
    shard = weights.shard
    queries, keys = (heads.times(spec.head_size) for heads in shard.heads(spec))
    # Neighbouring ranks may hold the same KV head, and then the first of them counts it.
    earlier = replace(shard, rank=shard.rank - 1)
    counts_keys = shard.leads or earlier.heads(spec)[1].start * spec.head_size != keys.start
    gains = weights.stacked({"query_norm": queries, "key_norm": keys})
    return JointNorm(
        gains, queries.size, 1 / queries.whole, counts_keys / keys.whole, model.norm_eps
    )


def load_post_norm(model: ModelSpec, weights: Weights, part: str) -> Norm | None:
    return load_norm(model, weights, part) if model.post_norms else None


class StreamScale:
    def __init__(
        self, model: ModelSpec, spec: StreamScaleSpec, kernels: Kernels, weights: Weights
    ) -> None:
        self._scale = weights.stacked({"stream_scale": 1})

    def __call__(self, stream: Residual, step: Step) -> None:
        stream.settled().mul_(self._scale)
