"""The feed-forward block, with a gate or without."""

from inspan.core.model.spec import GatedMlpSpec, ModelSpec, PlainMlpSpec
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.linear import ColumnParallel, RowParallel
from inspan.model.norms import load_norm, load_post_norm
from inspan.model.residual import Residual
from inspan.model.weights import Weights


class Mlp:
    def __init__(
        self,
        model: ModelSpec,
        spec: GatedMlpSpec | PlainMlpSpec,
        kernels: Kernels,
        weights: Weights,
    ) -> None:
        hidden, width = model.hidden_size, weights.shard.width(spec.width)
        self._gated = isinstance(spec, GatedMlpSpec)
        self._activation = spec.activation
        self._norm = load_norm(model, weights, "feed_forward_norm")
        parts = {"gate": width, "up": width} if self._gated else {"up": width}
        self._up = ColumnParallel.load(kernels, weights, parts, hidden, spec.bias)
        post_norm = load_post_norm(model, weights, "feed_forward_post_norm")
        self._down = RowParallel(kernels, weights, "down", width, hidden, spec.bias, post_norm)

    def __call__(self, stream: Residual, step: Step) -> None:
        self._down(self._up(stream, self._norm, self._gated, self._activation), stream)
