"""Drafts from a sequence's own past: what followed the longest match of its last tokens.

Its tokens lie in pages, as keys and values do, so a cached prefix brings them along.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor

from inspan.core.model.speculation import Lookup
from inspan.kernels.step import SlotState, Step, read_row
from inspan.kernels.toolchain import jit, launch, target, tl

_BLOCK = 2048


class TokenPages(NamedTuple):
    pages: Tensor  # [pages, page size]
    page_table: Tensor


def reference(step: Step, past: TokenPages, state: SlotState, lengths: Lookup, out: Tensor) -> None:
    """Store the step's tokens. For each row that drew one, put the length of its match into
    `out[slot]`, or 0 if it is too short, and that match's sequel into the slot's drafts.

    Of equal matches the latest wins. A sequel that reaches the end starts over.
    """
    size = past.pages.shape[1]
    real = step.slots >= 0
    slots, positions = step.slots[real], step.positions[real]
    past.pages[past.page_table[slots, positions // size], positions % size] = step.tokens[real]
    for slot in step.rows[step.row_draws[:, 0] >= 0, 2].tolist():
        end, drafts = int(state.lengths[slot]), state.next_tokens[slot]
        held = past.pages[past.page_table[slot, : -(-end // size)]].flatten()[:end]
        tokens = np.append(held.cpu().numpy(), int(drafts[0]))
        ends, length = np.arange(end), 0
        while length < lengths.most:
            longer = ends[ends >= length]
            if not len(longer := longer[tokens[longer - length] == tokens[end - length :][:1]]):
                break
            ends, length = longer, length + 1
        out[slot] = length * (length >= lengths.least)
        if length >= lengths.least:
            drafts[1:] = drafts.new_tensor(np.resize(tokens[ends[-1] + 1 :], len(drafts) - 1))


def look_up(step: Step, past: TokenPages, state: SlotState, lengths: Lookup, out: Tensor) -> None:
    launch(
        _look_up,
        (len(step.rows),),
        *(step.rows, step.row_draws, step.tokens, *past, past.page_table.stride(0)),
        *(state.lengths, state.next_tokens, out),
        LEAST=lengths.least,
        MOST=lengths.most,
        WIDTH=state.next_tokens.shape[1],
        PAGE_SIZE=past.pages.shape[1],
        BLOCK=_BLOCK,
        num_warps=target().warps(512),
    )


@jit()
def _address(past: tl.tensor, at: tl.tensor, real: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    pages, table = past
    return pages + tl.load(table + at // PAGE_SIZE, real, other=0) * PAGE_SIZE + at % PAGE_SIZE


@jit("table_stride")
def _look_up(
    rows: tl.tensor,
    row_draws: tl.tensor,
    tokens: tl.tensor,
    pages: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    lengths: tl.tensor,
    next_tokens: tl.tensor,
    out: tl.tensor,
    LEAST: tl.constexpr,
    MOST: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, count, slot, start = read_row(rows, tl.program_id(0))
    past, index = (pages, page_table + slot * table_stride), tl.arange(0, BLOCK)
    for done in range(0, count, BLOCK):
        real = done + index < count
        own = tl.load(tokens + first + done + index, real)
        tl.store(_address(past, start + done + index, real, PAGE_SIZE), own, real)
    if tl.load(row_draws + tl.program_id(0) * 2) < 0:
        return
    tl.debug_barrier()

    end, newest = tl.load(lengths + slot), tl.load(next_tokens + slot * WIDTH)
    longest, match = 0, 0
    for done in range(0, end, BLOCK):
        ends = done + index
        alive = ends < end
        alive &= tl.load(_address(past, ends, alive, PAGE_SIZE), alive, other=-9) == newest
        length, latest = 0, tl.max(tl.where(alive, ends, -1))
        while (latest >= 0) & (length < MOST):
            length += 1
            if length >= longest:
                longest, match = length, latest
            alive &= ends >= length
            own = tl.load(_address(past, end - length, length <= end, PAGE_SIZE), length <= end)
            alive &= (
                tl.load(_address(past, ends - length, alive, PAGE_SIZE), alive, other=-9) == own
            )
            latest = tl.max(tl.where(alive, ends, -1))

    tl.store(out + slot, tl.where(longest >= LEAST, longest, 0))
    if longest >= LEAST:
        drafts = tl.arange(0, 32)
        at = match + 1 + drafts % (end - match)
        sequel = tl.load(_address(past, at, at < end, PAGE_SIZE), at < end, other=0)
        sequel = tl.where(at < end, sequel, newest)
        tl.store(next_tokens + slot * WIDTH + 1 + drafts, sequel, drafts < WIDTH - 1)
