"""What a delta net keeps of each sequence, and how a step's rows find it."""

from typing import NamedTuple

from torch import Tensor

from inspan.kernels.step import Step, cut_rows

SPAN = 64  # tokens


class LayerState(NamedTuple):
    """Each sequence has one cell, which a step changes in place. Zeros mean that it is new.

    `recent` is a ring, with the input at position p in row p % taps. So a token that is decoded
    replaces the one row that it does not read, and heads that share channels cannot race.
    """

    recent: Tensor  # [cells, taps, channels]
    memory: Tensor  # [cells, value heads, key size, value size], in float32


class StateLayout(NamedTuple):
    """Each is a list of rows, with their cells in place of their slots."""

    decoding: Tensor
    prompts: Tensor
    spans: Tensor  # for Triton: the prompts cut by SPAN, each naming its row


def plan_reference(step: Step, cells: Tensor) -> StateLayout:
    rows = step.rows.clone()
    rows[:, 2] = cells.index_select(0, rows[:, 2])[:, 0]
    return StateLayout(rows[: step.decoding_rows], rows[step.decoding_rows :], rows[:0])


def plan_states(step: Step, cells: Tensor) -> StateLayout:
    decoding, prompts, _ = plan_reference(step, cells)
    return StateLayout(decoding, prompts, cut_rows(prompts, SPAN, len(step.tokens), names_row=True))
