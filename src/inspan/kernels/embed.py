"""Token embedding. The table has the tokens from `first` on, and any other gives zeros."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels.packed.layout import Matrix, Packed, unpacked
from inspan.kernels.packed.planes import operand
from inspan.kernels.packed.unpack import unpack_tile
from inspan.kernels.toolchain import ceil_div, jit, launch, tl

_BLOCK = 1024


class Extras(NamedTuple):
    """Each token's row is scaled, and then gains the row of its position."""

    scale: float = 1.0
    position_table: Tensor | None = None
    positions: Tensor | None = None


NO_EXTRAS = Extras()


def reference(
    tokens: Tensor,
    table: Matrix,
    dtype: torch.dtype,
    first: int = 0,
    extras: Extras = NO_EXTRAS,
) -> Tensor:
    rows = tokens - first
    nearest = rows.clamp(0, len(table) - 1)
    held = table[nearest]
    out = unpacked(held) if isinstance(held, Packed) else held
    out = out.to(dtype).masked_fill_((rows != nearest)[:, None], 0)
    if extras.scale != 1:
        out *= extras.scale
    return (
        out if extras.position_table is None else out.add_(extras.position_table[extras.positions])
    )


def embed(
    tokens: Tensor,
    table: Matrix,
    dtype: torch.dtype,
    first: int = 0,
    extras: Extras = NO_EXTRAS,
) -> Tensor:
    rows, width = len(tokens), table.shape[1]
    out = torch.empty(rows, width, dtype=dtype, device=tokens.device)
    values, packing = operand(table)
    # Never overlapped: later kernels rely on all that came before it having ended.
    launch(
        _embed,
        (rows, ceil_div(width, _BLOCK)),
        *(tokens, values, out, first, len(table)),
        *(extras.position_table, extras.positions, extras.scale, packing, width, _BLOCK),
    )
    return out


@jit("first", "held")
def _embed(
    tokens: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    held: tl.tensor,
    position_table: tl.tensor,
    positions: tl.tensor,
    SCALE: tl.constexpr,
    PACKING: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    entry = (tl.load(tokens + row) - first).to(tl.int64)
    is_held = (entry >= 0) & (entry < held)
    if PACKING is None:
        values = tl.load(table + entry * WIDTH + columns, (columns < WIDTH) & is_held, other=0.0)
    else:
        rows = tl.where(is_held, entry, tl.zeros((1, 1), tl.int64))
        tile = unpack_tile(table, rows, tl.program_id(1) * BLOCK, WIDTH, PACKING, BLOCK)
        values = tl.where(is_held, tl.reshape(tile, (BLOCK,)), 0.0)
    if SCALE != 1.0:
        values = values.to(tl.float32) * SCALE
    if position_table is not None:
        learned = position_table + tl.load(positions + row).to(tl.int64) * WIDTH + columns
        values = values.to(tl.float32) + tl.load(learned, columns < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)
