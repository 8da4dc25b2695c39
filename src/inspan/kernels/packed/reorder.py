"""Putting inputs in the order of a matrix's stored columns. `layout.ordered` is the reference."""

from __future__ import annotations

from torch import Tensor

from inspan.kernels.packed.layout import Matrix, Packed
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, tl

_BLOCK = 512


def has_order(weight: Matrix) -> bool:
    return isinstance(weight, Packed) and weight.order is not None


def reorder(x: Tensor, weight: Matrix, experts: Tensor | None = None) -> Tensor:
    """With `experts`, the result has a row for each pair, in the order of that pair's expert."""
    if not isinstance(weight, Packed) or (order := weight.order) is None:
        return x
    rows, columns = len(x) if experts is None else experts.numel(), order.shape[-1]
    out = x.new_empty(rows, columns)
    launch(
        _reorder,
        (rows, ceil_div(columns, _BLOCK)),
        *(x, order, experts if order.ndim == 2 else None, out, x.shape[1], columns),
        PAIRS_A_ROW=rows // len(x),
        BLOCK=_BLOCK,
    )
    return out


@jit()
def _reorder(
    x: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    columns: tl.tensor,
    PAIRS_A_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    if experts is not None:
        order += tl.maximum(tl.load(experts + row), 0) * columns
    source = tl.load(order + column, column < columns, other=-1)
    values = tl.load(x + row // PAIRS_A_ROW * inputs + source, source >= 0, other=0.0)
    tl.store(out + row * columns + column, values, column < columns)
