"""What a delta net keeps of each sequence, and how a step's rows find it."""

from typing import NamedTuple

from torch import Tensor

from inspan.kernels.step import Step, cut_rows

SPAN = 64  # tokens


class LayerState(NamedTuple):
    """Each sequence has one cell, which a step changes in place. Zeros mean that it is new.

    `recent` is a ring, with the input at position p in row p % its length. So a decoding row
    replaces only rows that it does not read, and heads that share channels cannot race.

    `memory` stays at the last token that was no draft. Each draft leaves a record of its key, its
    update and its decay, and the next step takes in those that held: M = decay × M + key ⊗ update.
    """

    recent: Tensor  # [cells, taps + drafts, channels]
    memory: Tensor  # [cells, value heads, key size, value size], in float32
    records: Tensor  # [cells, value heads, drafts, key size + value size + 1, and padding]

    @property
    def drafts(self) -> int:
        return self.records.shape[2]


class StateLayout(NamedTuple):
    """Each is a list of rows, with their cells in place of their slots."""

    decoding: Tensor
    prompts: Tensor
    spans: Tensor  # for Triton: the prompts cut by SPAN, each naming its row
    kept: Tensor  # for each decoding row: how many of its cell's records hold


def plan_reference(step: Step, cells: Tensor) -> StateLayout:
    rows = step.rows.clone()
    rows[:, 2] = cells.index_select(0, rows[:, 2])[:, 0]
    decoding = step.decoding_rows
    return StateLayout(rows[:decoding], rows[decoding:], rows[:0], step.kept[:decoding])


def plan_states(step: Step, cells: Tensor) -> StateLayout:
    layout = plan_reference(step, cells)
    return layout._replace(spans=cut_rows(layout.prompts, SPAN, len(step.tokens), names_row=True))
