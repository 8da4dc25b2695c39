"""A prompt's gated product on Hopper, whose copy engine lets Triton keep up with the library.

The gate is applied before anything is stored, which spares two passes over twice the output.
"""

from __future__ import annotations

from torch import Tensor

from inspan.core.model.spec import Activation
from inspan.kernels.linear.activation import gate_with
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, target, tl

_TOKENS, _OUTPUTS, _COLUMNS = 128, 128, 64  # of a tile
_BAND = 16  # tiles of tokens, whose inputs stay in the card's cache while the weights pass
_LEAST_TOKENS = 960  # below this the library's choice of tiles fills the card better
_LIBRARY_STUMBLES = {(448, 14336)}  # tokens and outputs, for which it takes 1.6 times as long


def suits(x: Tensor, weight: Tensor) -> bool:
    """The copy engine takes rows of whole 16 bytes."""
    if not target().hopper or x.itemsize != 2:
        return False
    (tokens, columns), outputs = x.shape, len(weight) // 2
    is_aligned = not (columns % 8 or outputs % 8 or x.data_ptr() % 16 or weight.data_ptr() % 16)
    is_long = tokens >= _LEAST_TOKENS or (tokens, outputs) in _LIBRARY_STUMBLES
    return is_aligned and is_long and _tiles(tokens, outputs) >= target().processors


def gated_product(x: Tensor, weight: Tensor, function: Activation) -> Tensor:
    from triton.tools.tensor_descriptor import TensorDescriptor

    (tokens, columns), outputs = x.shape, len(weight) // 2
    out = x.new_empty(tokens, outputs)
    launch(
        _gated_product,
        (min(_tiles(tokens, outputs), target().processors),),
        TensorDescriptor.from_tensor(x, [_TOKENS, _COLUMNS]),
        TensorDescriptor.from_tensor(weight.view(2, outputs, columns), [2, _OUTPUTS, _COLUMNS]),
        TensorDescriptor.from_tensor(out, [_TOKENS, _OUTPUTS]),
        ceil_div(tokens, _TOKENS),
        OUTPUT_TILES=ceil_div(outputs, _OUTPUTS),
        COLUMNS=columns,
        FUNCTION=function,
        BAND=_BAND,
        num_warps=8,
        num_stages=3,
    )
    return out


def _tiles(tokens: int, outputs: int) -> int:
    return ceil_div(tokens, _TOKENS) * ceil_div(outputs, _OUTPUTS)


@jit("token_tiles")
def _gated_product(
    x: tl.tensor_descriptor,
    halves: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    token_tiles: tl.tensor,
    OUTPUT_TILES: tl.constexpr,
    COLUMNS: tl.constexpr,
    FUNCTION: tl.constexpr,
    BAND: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Past a tensor's edge, the copy engine reads zeros and writes nothing."""
    TOKENS: tl.constexpr = out.block_shape[0]
    OUTPUTS: tl.constexpr = out.block_shape[1]
    WIDTH: tl.constexpr = x.block_shape[1]
    await_inputs(OVERLAP)
    tiles = token_tiles * OUTPUT_TILES
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        first, within = tile // (BAND * OUTPUT_TILES) * BAND, tile % (BAND * OUTPUT_TILES)
        height = tl.minimum(token_tiles - first, BAND)
        token, output = (first + within % height) * TOKENS, within // height * OUTPUTS
        sums = tl.zeros((TOKENS, 2 * OUTPUTS), tl.float32)
        for column in range(0, COLUMNS, WIDTH):
            both = tl.reshape(halves.load([0, output, column]), (2 * OUTPUTS, WIDTH))
            sums = tl.dot(x.load([token, column]), tl.trans(both), sums)
        gate, up = tl.split(tl.permute(tl.reshape(sums, (TOKENS, 2, OUTPUTS)), 0, 2, 1))
        out.store([token, output], gate_with(gate, up, FUNCTION).to(out.dtype))
