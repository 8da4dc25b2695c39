"""Adding to the residual through a norm. `kernels.post_norm` has the contract."""

from torch import Tensor, float32

from inspan.kernels.cpu.library import FORMATS, Library, address
from inspan.kernels.norm import Norm


class NormAndAdd:
    def __init__(self, library: Library) -> None:
        self._run = library.function("norm_and_add", pointers=3, integers=3, floats=2)

    def __call__(self, residual: Tensor, delta: Tensor, norm: Norm) -> None:
        stored = norm.weight.dtype
        self._run(
            address(residual, float32),
            address(delta.sum(0) if delta.ndim == 3 else delta, float32),
            address(norm.weight, stored),
            *residual.shape,
            FORMATS[stored],
            norm.eps,
            norm.plus_one,
        )
