"""What a delta net keeps of each sequence, and how a step's rows find it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from inspan.kernels.paged_cache import Ints, Rows, spread
from inspan.kernels.toolchain import jit, tl

SPAN = 64  # tokens


class LayerState(NamedTuple):
    """Each sequence has one cell, which a step changes in place. Zeros mean that it is new.

    `recent` is a ring, with the input at position p in row p % taps. So a token that is decoded
    replaces the one row that it does not read, and heads that share channels cannot race.
    """

    recent: Tensor  # [cells, taps, channels]
    memory: Tensor  # [cells, value heads, key size, value size], in float32


class StateLayout(NamedTuple):
    """Each is a list of (first token, tokens, cell, first position)."""

    decoding: Tensor  # the rows of one token that come first; padding has the cell -1
    prompts: Tensor  # the other rows
    spans: Tensor  # those cut into runs of up to SPAN tokens, with the row's index for its cell

    def rows(self) -> Iterator[tuple[slice, int, int]]:
        """On the host: the tokens, the cell and the first position of each real row."""
        for first, count, cell, start in self.decoding.tolist() + self.prompts.tolist():
            if cell >= 0:
                yield slice(first, first + count), cell, start


def plan_states(rows: Rows, cells: Ints, decoding_room: int) -> list[Ints]:
    """The lists of a StateLayout. Where all rows decode, only `decoding_room` sets their shapes."""
    table = np.stack([rows.first_tokens, rows.counts, cells, rows.starts], axis=1, dtype=np.int32)
    singles, prompts = np.split(table, [rows.decoding])
    decoding = np.full((decoding_room, 4), -1, np.int32)
    decoding[: len(singles)] = singles
    if not len(prompts):
        return [decoding, prompts, prompts]
    owners, index = spread(-(-prompts[:, 1] // SPAN))
    firsts, counts, _, starts = prompts[owners].T
    skipped = index * SPAN
    spans = firsts + skipped, np.minimum(counts - skipped, SPAN), owners, starts + skipped
    return [decoding, prompts, np.stack(spans, axis=1, dtype=np.int32)]


@jit()
def read_entry(entries: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Of a StateLayout's list. The numbers that lead to addresses come in 64 bits."""
    entry = entries + index * 4
    first, cell = tl.load(entry).to(tl.int64), tl.load(entry + 2).to(tl.int64)
    return first, tl.load(entry + 1), cell, tl.load(entry + 3)
