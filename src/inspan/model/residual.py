"""The residual stream."""

from dataclasses import dataclass

from torch import Tensor

from inspan.kernels.norm import Norm
from inspan.kernels.suite import Kernels


@dataclass
class Residual:
    """Its value is `total + pending`: the addition waits for the next norm, which does it free."""

    total: Tensor
    pending: Tensor | None = None

    def normed(self, norm: Norm, kernels: Kernels) -> Tensor:
        pending, self.pending = self.pending, None
        return kernels.add_norm(self.total, pending, norm)
