"""A weight matrix, and the three ways in which a decoder uses one."""

from collections.abc import Mapping

from torch import Tensor

from inspan.kernels.norm import Norm
from inspan.kernels.suite import Kernels
from inspan.model.residual import Residual
from inspan.model.weights import Weights


class Linear:
    def __init__(self, kernels: Kernels, weight: Tensor, bias: Tensor | None = None) -> None:
        self._kernels = kernels
        self._weight = weight
        self._bias = bias

    @classmethod
    def load(
        cls, kernels: Kernels, weights: Weights, parts: Mapping[str, int], inputs: int, bias: bool
    ) -> "Linear":
        weight = weights.stacked(parts, inputs)
        return cls(kernels, weight, weights.stacked(parts, kind="bias") if bias else None)

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) <= self._kernels.fused_rows:
            return self._kernels.fused_product(x, self._weight, self._bias)
        return self._kernels.matmul(x, self._weight, self._bias)

    def read(self, stream: Residual, norm: Norm, gated: bool = False) -> Tensor:
        """Project the stream's norm; if `gated`, through the activation too."""
        kernels = self._kernels
        if len(stream.total) <= kernels.fused_rows and stream.pending is None:
            return kernels.fused_product(stream.total, self._weight, self._bias, norm, gated)
        out = self(stream.normed(norm, kernels))
        return kernels.gated_activation(out) if gated else out

    def write(self, x: Tensor, stream: Residual) -> None:
        """Add the projection of `x` to the stream."""
        if len(x) <= self._kernels.fused_rows:
            self._kernels.fused_product(x, self._weight, self._bias, add_to=stream.total)
        else:
            stream.pending = self(x)
