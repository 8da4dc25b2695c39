"""Token embedding. A source below zero, -1 - slot, means the token last sampled for that slot.

The table's rows are those of the tokens from `first` on. Any other token gives zeros.
"""

from __future__ import annotations

import torch
from torch import Tensor

from inspan.kernels.toolchain import ceil_div, jit, launch, tl

_BLOCK = 1024


def reference(
    sources: Tensor, last_tokens: Tensor, table: Tensor, dtype: torch.dtype, first: int = 0
) -> Tensor:
    tokens = torch.where(sources < 0, last_tokens[(-1 - sources).clamp(min=0)], sources)
    rows = tokens.clamp(min=0) - first
    nearest = rows.clamp(0, len(table) - 1)
    return table[nearest].to(dtype).masked_fill_((rows != nearest)[:, None], 0)


def embed(
    sources: Tensor, last_tokens: Tensor, table: Tensor, dtype: torch.dtype, first: int = 0
) -> Tensor:
    rows, width = len(sources), table.shape[1]
    out = torch.empty(rows, width, dtype=dtype, device=table.device)
    # Never overlapped: later kernels rely on all that came before it having ended.
    launch(
        _embed,
        (rows, ceil_div(width, _BLOCK)),
        *(sources, last_tokens, table, out, first, len(table), width, _BLOCK),
    )
    return out


@jit("first", "held")
def _embed(
    sources: tl.tensor,
    last_tokens: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    held: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(sources + row)
    if token < 0:
        token = tl.maximum(tl.load(last_tokens - 1 - token), 0)  # a failed row holds NAN_TOKEN
    entry = (token - first).to(tl.int64)
    readable = (columns < WIDTH) & (entry >= 0) & (entry < held)
    values = tl.load(table + entry * WIDTH + columns, readable, other=0.0)
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)
