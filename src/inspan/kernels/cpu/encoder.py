"""The kernels that only an encoder calls."""

import numpy as np
import torch
from torch import Tensor, float32, int32

from inspan.core.model.spec import Activation
from inspan.kernels.attention.text_attention import TextSpans
from inspan.kernels.cpu.library import FORMATS, Library, address
from inspan.kernels.cpu.product import ACTIVATIONS, Product
from inspan.kernels.norm import Norm
from inspan.kernels.packed.layout import Matrix, Packed

_NO_WINDOW = 2**31 - 1
_MOST_PANEL_COLUMNS = 16384  # a panel lies on a thread's stack


class PanelProduct:
    def __init__(self, library: Library, otherwise: Product) -> None:
        self._run = library.function("panel_product", pointers=4, integers=5)
        self._otherwise = otherwise

    def __call__(
        self, x: Tensor, weight: Matrix, bias: Tensor, activation: Activation | None = None
    ) -> Tensor:
        if isinstance(weight, Packed) or x.shape[1] > _MOST_PANEL_COLUMNS:
            return self._otherwise(x, weight, bias, activation=activation)
        stored, out = weight.dtype, x.new_empty(len(x), len(weight))
        self._run(
            *(address(x, float32), address(weight, stored), address(bias, stored), out.data_ptr()),
            *(*x.shape, len(weight), FORMATS[stored], ACTIVATIONS[activation]),
        )
        return out


class TextAttention:
    """To the prefill kernel each token is a page, and a text's pages count on from its first."""

    def __init__(self, library: Library) -> None:
        self._run = library.function("prefill_attention", pointers=10, integers=8, floats=3)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, spans: TextSpans) -> Tensor:
        queries, keys, values = queries.contiguous(), keys.contiguous(), values.contiguous()
        (tokens, heads, head_size), lengths = queries.shape, spans.lengths.numpy()
        pages, starts = np.arange(tokens, dtype=np.int32), np.zeros_like(lengths)
        visible_ends, out = lengths.repeat(lengths), torch.empty_like(queries)
        if not self._run(
            *(address(queries, float32), None, address(keys, float32), address(values, float32)),
            *(pages.ctypes.data, address(spans.firsts, int32), starts.ctypes.data),
            *(address(spans.lengths, int32), visible_ends.ctypes.data, out.data_ptr()),
            *(len(lengths), heads, heads, head_size, 1, 1, _NO_WINDOW, FORMATS[float32]),
            *(head_size**-0.5, 1.0, 0.0),
        ):
            raise MemoryError
        return out


class AddLayerNorm:
    def __init__(self, library: Library) -> None:
        self._run = library.function("add_layer_norm", pointers=4, integers=3, floats=1)

    def __call__(self, residual: Tensor, delta: Tensor, norm: Norm) -> Tensor:
        assert norm.bias is not None
        stored = norm.weight.dtype
        self._run(
            *(address(residual, float32), address(delta, float32)),
            *(address(norm.weight, stored), address(norm.bias, stored)),
            *(*residual.shape, FORMATS[stored], norm.eps),
        )
        return residual
