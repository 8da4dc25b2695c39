"""A step's buffers, and the kernels that join them to what the device knows of each slot."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inspan.kernels.toolchain import jit, launch, tl

FROM_SLOT = -1  # in place of a start or a token that only the device knows
REJECTED = -2  # in place of a token that was drawn after a wrong draft
_BLOCK = 256


class SlotState(NamedTuple):
    """There is a slot to spare at the end, and a draft, for padding to write to."""

    lengths: Tensor  # how many tokens are in the cache
    next_tokens: Tensor  # the newest token, and guesses at those after it
    kept: Tensor  # how many drafts held in its last step
    fixed_kept: int = -1  # see `Speculation`


@dataclass
class Step:
    """All are int32. The tokens of all rows lie end to end, and padding has the slot -1.

    Triton's kernels read only tensors, so a graph can replay them with new contents.
    """

    rows: Tensor  # [rows, 4]: first token, tokens (0 for padding), slot, first position
    row_draws: Tensor  # [rows, 2]: its first draw (-1 for none), and how many drafts it checks
    kept: Tensor  # for each row: how many drafts held in its slot's last step
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    decoding_slots: Tensor  # as `slots`, for the tokens of the decoding rows alone
    draw_slots: Tensor  # for each row of logits
    decoding_rows: int  # so many come first. The others are parts of prompts
    draw_tokens: Tensor | None = None  # for each row of logits; None if every token has one
    rope_shifts: Tensor | None = None  # [tokens, 3]: from a position to those on a rope's axes
    lookahead: Tensor | None = None  # how many later tokens of its row a token sees
    following: Tensor | None = None  # for a drafter: the token after each, or -1 - its draw
    adapter_tiles: Tensor | None = None  # if any token has a LoRA adapter: see linear/low_rank.py
    draw_adapter_tiles: Tensor | None = None  # the same, for `draw_tokens` alone
    image_features: tuple[Tensor, Tensor] | None = None  # some tokens, and their features
    tapped: dict[int, Tensor | None] = field(default_factory=dict)  # the stream after some layers
    layouts: dict[Hashable, Any] = field(default_factory=dict)  # see model.blocks.CachingBlock

    @property
    def prompts(self) -> Tensor:
        return self.rows[self.decoding_rows :]

    @property
    def row_slots(self) -> Tensor:
        return torch.where(self.rows[:, 1] > 0, self.rows[:, 2], -1)

    @property
    def draw_positions(self) -> Tensor:
        drawn = self.draw_tokens
        return self.positions if drawn is None else self.positions.index_select(0, drawn)

    @property
    def draw_inputs(self) -> Tensor:
        """The token that each row of logits follows."""
        drawn = self.draw_tokens
        return self.tokens if drawn is None else self.tokens.index_select(0, drawn)


def prepare_reference(step: Step, state: SlotState, lag: int = 0) -> None:
    """Fill in the positions, and whatever the host left to the slots.

    A start of FROM_SLOT - n is n tokens past the slot's length, for a drafter. Its positions may
    `lag` behind its tokens.
    """
    buffers = step.rows, step.kept, step.tokens, step.positions
    rows, kept, tokens, positions = arrays = [buffer.cpu().numpy() for buffer in buffers]
    lengths, next_tokens, slots_kept = (part.cpu().numpy() for part in state[:3])
    for row, (first, count, slot, start) in enumerate(rows.tolist()):
        if (ahead := FROM_SLOT - start) >= 0:
            start = rows[row, 3] = lengths[slot] + ahead - lag
            tokens[first : first + count] = next_tokens[slot, ahead : ahead + count].clip(0)
            kept[row] = slots_kept[slot]
        positions[first : first + count] = range(start, start + count)
    for buffer, array in zip(buffers, arrays, strict=True):
        if not buffer.is_cpu:
            buffer.copy_(torch.from_numpy(array))


def commit_reference(step: Step, drawn: Tensor, state: SlotState) -> None:
    """Keep each row's draws up to the first that differs from its draft, and move its slot on."""
    tokens, picks = step.tokens.tolist(), drawn.tolist()
    moves = []
    for (first, count, slot, start), (draw, drafts) in zip(
        step.rows.tolist(), step.row_draws.tolist(), strict=True
    ):
        if draw < 0:
            continue
        kept = next((n for n in range(drafts) if picks[draw + n] != tokens[first + n + 1]), drafts)
        kept = kept if state.fixed_kept < 0 else min(state.fixed_kept, drafts)
        if kept < drafts:
            drawn[draw + kept + 1 : draw + drafts + 1] = REJECTED
        moves.append((slot, start + count - drafts + kept, picks[draw + kept], kept))
    slots, *values = drawn.new_tensor(moves).view(-1, 4).T
    state.lengths[slots], state.next_tokens[slots, 0], state.kept[slots] = values


def prepare(step: Step, state: SlotState, lag: int = 0) -> None:
    buffers = step.rows, step.kept, step.tokens, step.positions
    width = state.next_tokens.shape[1]
    launch(_prepare, (len(step.rows),), *buffers, *state[:3], lag, width, _BLOCK)


def commit(step: Step, drawn: Tensor, state: SlotState) -> None:
    buffers = step.rows, step.row_draws, step.tokens, drawn
    width = state.next_tokens.shape[1]
    launch(_commit, (len(step.rows),), *buffers, *state, width, REJECTED, num_warps=1)


def cut_rows(rows: Tensor, size: int, tokens: int, names_row: bool = False) -> Tensor:
    """Rows of so many `tokens` in all, as parts of up to `size`, and then parts that are empty.

    Those with the longest context come first, so that short ones fill the gaps at the end.
    With `names_row`, a part has its row's index in place of the slot.
    """
    parts = rows.new_zeros(len(rows) + (tokens - 1) // size if len(rows) else 0, 4)
    if len(rows):
        launch(_cut_rows, (len(rows),), rows, parts, len(rows), size, names_row, _BLOCK)
    return parts


@jit()
def read_row(rows: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The numbers that lead to addresses come in 64 bits."""
    row = rows + index * 4
    return (
        tl.load(row).to(tl.int64),
        tl.load(row + 1),
        tl.load(row + 2).to(tl.int64),
        tl.load(row + 3),
    )


@jit("lag")
def _prepare(
    rows: tl.tensor,
    kept: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    lengths: tl.tensor,
    next_tokens: tl.tensor,
    slots_kept: tl.tensor,
    lag: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, count, slot, start = read_row(rows, tl.program_id(0))
    index = tl.arange(0, BLOCK)
    tl.debug_barrier()  # every thread has read the start before one replaces it
    if start < 0:
        ahead = -1 - start
        start = tl.load(lengths + slot) + ahead - lag
        tl.store(kept + tl.program_id(0), tl.load(slots_kept + slot))
        tl.store(rows + tl.program_id(0) * 4 + 3, start)
        own = tl.load(next_tokens + slot * WIDTH + ahead + index, index < count, other=0)
        tl.store(tokens + first + index, tl.maximum(own, 0), index < count)  # NAN_TOKEN is below
    for done in range(0, count, BLOCK):
        tl.store(positions + first + done + index, start + done + index, done + index < count)


@jit()
def _commit(
    rows: tl.tensor,
    row_draws: tl.tensor,
    tokens: tl.tensor,
    drawn: tl.tensor,
    lengths: tl.tensor,
    next_tokens: tl.tensor,
    slots_kept: tl.tensor,
    FIXED_KEPT: tl.constexpr,
    WIDTH: tl.constexpr,
    REJECTED: tl.constexpr,
) -> None:
    first, count, slot, start = read_row(rows, tl.program_id(0))
    draw = tl.load(row_draws + tl.program_id(0) * 2)
    drafts = tl.load(row_draws + tl.program_id(0) * 2 + 1)
    if draw >= 0:
        index = tl.arange(0, 32)
        picks = tl.load(drawn + draw + index, index <= drafts, other=0)
        guesses = tl.load(tokens + first + 1 + index, index < drafts, other=0)
        kept = tl.min(tl.where((index < drafts) & (picks == guesses), drafts, index))
        if FIXED_KEPT >= 0:
            kept = tl.minimum(drafts, FIXED_KEPT)
        tl.store(slots_kept + slot, kept)
        tl.store(drawn + draw + index, REJECTED, (index > kept) & (index <= drafts))
        tl.store(lengths + slot, start + count - drafts + kept)
        tl.store(next_tokens + slot * WIDTH, tl.sum(tl.where(index == kept, picks, 0)))


@jit("row_count", "size")
def _cut_rows(
    rows: tl.tensor,
    parts: tl.tensor,
    row_count: tl.tensor,
    size: tl.tensor,
    NAMES_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, index = tl.program_id(0), tl.arange(0, BLOCK)
    first, count, slot, start = read_row(rows, row)
    own = tl.cdiv(count, size)
    last = own - 1
    for done in range(0, row_count, BLOCK):
        others = done + index
        counts = tl.load(rows + others * 4 + 1, others < row_count, other=0)
        ends = counts + tl.load(rows + others * 4 + 3, others < row_count, other=0)
        ahead = (ends > start + count) | ((ends == start + count) & (others < row))
        last += tl.sum(tl.where(ahead, tl.cdiv(counts, size), 0))
    for done in range(0, own, BLOCK):
        part, real = parts + (last - done - index) * 4, done + index < own
        skipped = (done + index) * size
        tl.store(part, first + skipped, real)
        tl.store(part + 1, tl.minimum(count - skipped, size), real)
        tl.store(part + 2, row if NAMES_ROW else slot, real)
        tl.store(part + 3, start + skipped, real)
