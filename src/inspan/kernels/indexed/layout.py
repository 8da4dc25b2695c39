"""How attention reads a selection.

A token's selection lists places in the cache. That is a page table for pages of one token, so the
usual kernels take each token as a sequence of its own which decodes, and need no sparse variants.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from inspan.core.model.spec import IndexerSpec
from inspan.kernels.attention.paged_cache import AttentionLayout, WorkLists
from inspan.kernels.step import Step


@dataclass(kw_only=True)
class IndexedLayout(AttentionLayout):
    """Its work lists are those of `selected_rows`."""

    slots: Tensor  # the step's
    positions: Tensor
    selected_rows: Tensor

    @classmethod
    def of(
        cls, own: AttentionLayout, step: Step, apart: Step, work_lists: WorkLists | None
    ) -> "IndexedLayout":
        return cls(
            **vars(replace(own, work_lists=work_lists)),
            slots=step.slots,
            positions=step.positions,
            selected_rows=apart.rows,
        )

    def over(self, selection: Tensor) -> AttentionLayout:
        mapping, positions = self.slot_mapping, self.rope_positions
        return AttentionLayout(
            self.selected_rows, selection, mapping, positions, work_lists=self.work_lists
        )


def tokens_apart(step: Step, spec: IndexerSpec) -> Step:
    """Each token decodes in the slot of its own index, at the last place of its selection."""
    own = torch.arange(len(step.slots), dtype=torch.int32, device=step.slots.device)
    real, tail = step.slots >= 0, (step.positions + 1) % spec.group
    last = torch.minimum(step.positions, tail + (spec.budget - 1))
    rows, slots = torch.stack([own, real.int(), own, last], 1), torch.where(real, own, -1)
    return replace(
        step, rows=rows, positions=last, slots=slots, decoding_slots=slots, decoding_rows=len(own)
    )
