"""What a rank knows of each running sequence, so that a plan need carry only changes."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from inspan.core.model.spec import ModelSpec
from inspan.core.protocol.pools import StepLimits
from inspan.core.protocol.step import StepPlan
from inspan.kernels.step import FROM_SLOT, SlotState, Step
from inspan.worker.step.images import ImagePositions
from inspan.worker.step.rows import Bucket, Ints, Rows
from inspan.worker.step.transfer import Packet


class Slots:
    """The host has the tokens that came with an admission. Only the device knows the later ones."""

    def __init__(
        self,
        spec: ModelSpec,
        limits: StepLimits,
        torch_device: torch.device,
        fixed_kept: int | None,
        names_following: bool,
    ) -> None:
        count, zeros = (
            limits.max_num_seqs + 1,
            partial(torch.zeros, dtype=torch.int32, device=torch_device),
        )
        forced = -1 if fixed_kept is None else fixed_kept
        self.state = SlotState(zeros(count), zeros(count, limits.drafts + 2), zeros(count), forced)
        self._names_following = names_following
        self.known_tokens: list[Ints] = [np.zeros(0, np.int32)] * count
        self._known_lengths = np.zeros(count, np.int32)
        self._image_positions = ImagePositions(spec, count)
        self._torch_device = torch_device

    def record(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            self.known_tokens[admission.slot] = np.array(admission.tokens, np.int32)
            self._known_lengths[admission.slot] = len(admission.tokens)
            self._image_positions.admit(admission)

    def rows(self, plan: StepPlan) -> Rows:
        return Rows(plan, self._known_lengths)

    def pack(
        self,
        plan: StepPlan,
        rows: Rows,
        bucket: Bucket,
        is_late: NDArray[np.bool_] | None = None,
        ahead: int = 0,
        adapter_tiles: Callable[[Ints], Ints] | None = None,
    ) -> Packet[Step]:
        """The buffers of a `Step`. A drafter's pass starts so far `ahead` of each slot's length."""
        sampled = rows.yields if is_late is None else rows.yields & ~is_late
        tokens, slots = np.zeros(bucket.tokens, np.int32), rows.slots.repeat(rows.counts)
        starts = rows.starts
        if plan.tokens:
            tokens[rows.firsts] = plan.tokens
        else:
            starts = np.where(rows.ahead > 0, starts, FROM_SLOT - ahead)
        for row in np.flatnonzero(rows.ahead > 0):
            start, count, first = rows.starts[row], rows.counts[row], rows.firsts[row]
            tokens[first : first + count] = self.known_tokens[rows.slots[row]][start:][:count]

        places = np.arange(len(starts))
        places[rows.decoding :] += bucket.decoding_rows - rows.decoding
        table = np.zeros((bucket.decoding_rows + bucket.prompts, 6), np.int32)
        table[:, 4] = -1
        first_draws = np.where(rows.yields, rows.first_draws, -1)
        columns = rows.firsts, rows.counts, rows.slots, starts, first_draws, rows.draws - 1
        table[places] = np.array(columns).T
        decoded = rows.bucket.draws - rows.bucket.prompts
        buffers = {
            "rows": table[:, :4].copy(),
            "row_draws": table[:, 4:].copy(),
            "kept": np.zeros(len(table), np.int32),
            "tokens": tokens,
            "positions": np.zeros_like(tokens),
            "slots": _padded(slots, bucket.tokens),
            "decoding_slots": _padded(slots[:decoded], bucket.draws if bucket.decoding_rows else 0),
            "draw_slots": _padded(
                np.where(sampled, rows.slots, -1).repeat(rows.draws), bucket.draws
            ),
        }
        if bucket.prompts:
            ends = (rows.firsts + rows.counts - 1)[rows.decoding :]
            buffers["draw_tokens"] = _padded(np.r_[:decoded, ends], bucket.draws, 0)
        if adapter_tiles:
            buffers["adapter_tiles"] = adapter_tiles(buffers["slots"])
        if adapter_tiles and bucket.prompts:
            buffers["draw_adapter_tiles"] = adapter_tiles(buffers["slots"][buffers["draw_tokens"]])
        if self._names_following:
            buffers["following"] = self._following(rows, bucket)
        buffers |= self._image_positions.buffers(rows, bucket)
        return Packet(
            buffers, self._torch_device, partial(Step, decoding_rows=bucket.decoding_rows)
        )

    def _following(self, rows: Rows, bucket: Bucket) -> Ints:
        following: Ints = -1 - np.arange(bucket.tokens, dtype=np.int32).clip(
            max=rows.bucket.draws - 1
        )
        for row in range(rows.decoding, len(rows.slots)):
            own = following[rows.firsts[row] :][: rows.counts[row]]
            known = self.known_tokens[rows.slots[row]][rows.starts[row] + 1 :][: len(own)]
            own[: len(known)], own[len(known) :] = known, -1 - rows.first_draws[row]
        return following


def _padded(values: Ints, size: int, padding: int = -1) -> Ints:
    out = np.full(size, padding, np.int32)
    out[: len(values)] = values
    return out
