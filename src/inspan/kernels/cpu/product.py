"""The fused matrix product, for any number of rows. `kernels.matvec` has the contract."""

import torch
from torch import Tensor, float32

from inspan.core.spec import Activation
from inspan.kernels.cpu.library import FORMATS, Library, address
from inspan.kernels.norm import Norm

_ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2, "relu": 3}  # as in product.c


class Product:
    def __init__(self, library: Library) -> None:
        self._run = library.function("product", pointers=6, integers=7, floats=2)

    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        norm: Norm | None = None,
        gated: bool = False,
        add_to: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Tensor:
        rows, columns = x.shape
        outputs, stored = weight.shape[0] // (2 if gated else 1), weight.dtype
        out = torch.empty(rows, outputs, dtype=float32) if add_to is None else add_to
        if not self._run(
            address(x, float32),
            address(weight, stored),
            None if bias is None else address(bias, stored),
            address(norm.weight, stored) if norm else None,
            address(norm.bias, stored) if norm and norm.bias is not None else None,
            address(out, float32),
            rows,
            columns,
            outputs,
            FORMATS[stored],
            _ACTIVATIONS[activation],
            gated,
            add_to is not None,
            norm.eps if norm else 0.0,
            norm.plus_one if norm else 0.0,
        ):
            raise MemoryError
        return out
