"""The gated feed-forward block."""

from inspan.core.spec import GatedMlpSpec, ModelSpec
from inspan.kernels.norm import Norm
from inspan.kernels.suite import Kernels
from inspan.model.linear import Reader, Writer
from inspan.model.residual import Residual
from inspan.model.weights import Weights


class GatedMlp:
    def __init__(
        self, model: ModelSpec, spec: GatedMlpSpec, kernels: Kernels, weights: Weights
    ) -> None:
        hidden, width = model.hidden_size, weights.shard.width(spec.width)
        self._norm = Norm(weights.stacked({"feed_forward_norm": hidden}), model.norm_eps)
        self._gate_up = Reader.load(
            kernels, weights, {"gate": width, "up": width}, hidden, spec.bias
        )
        self._down = Writer(kernels, weights, "down", width, hidden, spec.bias)

    def __call__(self, stream: Residual) -> None:
        self._down(self._gate_up(stream, self._norm, gated=True), stream)
