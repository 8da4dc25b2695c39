"""From a StepPlan to the tensors of a Batch."""

from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inspan.core.messages import Capacity
from inspan.core.spec import AttentionSpec, ModelSpec
from inspan.core.step import StepPlan
from inspan.kernels import decode_attention, prefill_attention
from inspan.kernels.paged_cache import AttentionLayout, Ints, Rows, spread
from inspan.kernels.recurrent_state import StateLayout
from inspan.kernels.suite import TRITON
from inspan.model.batch import Batch
from inspan.worker.caches import Caches
from inspan.worker.device import Device
from inspan.worker.image_layout import GridPositions, TwoWaySpans
from inspan.worker.page_table import PageTable
from inspan.worker.transfer import Packet

_NO_TOKENS = np.zeros(0, np.int32)


class Batcher:
    """Holds each slot's known tokens and page table, so that a plan need carry only changes."""

    def __init__(self, device: Device, spec: ModelSpec, caches: Caches, limits: Capacity) -> None:
        slots = limits.max_num_seqs
        self._place = device.place
        self._window = limits.window
        self.known_tokens: list[Ints] = [_NO_TOKENS] * slots
        self._known_lengths = np.zeros(slots, np.int32)
        self._sources = -1 - np.arange(slots, dtype=np.int32)  # of each slot's next token
        self._pages = PageTable(limits, device.place)
        self._window_pages = PageTable(limits, device.place) if limits.window else None
        self.last_tokens = torch.zeros(slots, dtype=torch.int32, device=device.place)
        self._takes_work_lists = device.kernels is TRITON and bool(caches.attentions)
        if self._takes_work_lists:
            layer = caches.attentions[0]
            self._cut_budget = decode_attention.cut_budget(device.processors, layer.kv_heads or 1)
            self._head_format = layer.head_size, device.dtype, caches.dtype
        self._states = caches.states
        self._grid = GridPositions(slots) if spec.vision and _has_rope_axes(spec) else None
        self._two_way = TwoWaySpans(slots) if spec.vision and spec.vision.is_two_way else None

    def record(self, plan: StepPlan) -> Rows:
        for admission in plan.admissions:
            self.known_tokens[admission.slot] = np.array(admission.tokens, np.int32)
            self._known_lengths[admission.slot] = len(admission.tokens)
            if self._grid:
                self._grid.admit(admission)
            if self._two_way:
                self._two_way.admit(admission)
        if self._states:
            self._states.before(plan)
        if plan.tokens:
            self._sources[plan.slots] = plan.tokens
        if plan.grants:
            self._pages.grant(plan.grants)
        if self._window_pages and plan.window_grants:
            self._window_pages.grant(plan.window_grants)
        return Rows(*np.array([plan.slots, plan.starts, plan.counts], np.int32))

    def reaches_end(self, rows: Rows) -> NDArray[np.bool_]:
        """For each row, whether it computes its last known token, and so yields a new one."""
        return rows.starts + rows.counts >= self._known_lengths[rows.slots]

    def pack(self, rows: Rows, padded_rows: int | None = None) -> Packet:
        """With `padded_rows`, for a step that only decodes, the shapes depend on that alone."""
        owners, index = spread(rows.counts)
        slots, positions = rows.slots[owners], rows.starts[owners] + index
        size = padded_rows or len(slots)
        sources, padded_positions = np.zeros((2, size), np.int32)
        sources[: len(slots)] = self._sources[slots]
        padded_positions[: len(slots)] = positions
        first_tokens = rows.first_tokens
        for row in np.flatnonzero(rows.starts < self._known_lengths[rows.slots]):
            start, count, first = rows.starts[row], rows.counts[row], first_tokens[row]
            sources[first : first + count] = self.known_tokens[rows.slots[row]][start:][:count]
        scored = first_tokens + rows.counts - 1 if len(slots) > len(rows.slots) else _NO_TOKENS
        room = padded_rows or rows.decoding
        arrays = [sources, padded_positions, scored, self._pages.places(slots, positions, size)]
        arrays += self._attention_work(rows, room)
        if self._window_pages:
            arrays.append(self._window_pages.places(slots, positions, size))
            arrays += self._attention_work(rows, room, self._window)
        if self._states:
            arrays += self._states.lay_out(rows, room)
        if self._grid:
            arrays.append(self._grid.of(rows, slots, positions, size))
        if self._two_way and rows.decoding < len(rows.slots):
            arrays.append(self._two_way.visible_ends(rows, positions))
        return Packet(arrays, self._place)

    def batch(self, rows: Rows, uploaded: list[Tensor]) -> Batch:
        sources, positions, scored, places, pieces, merges, tiles = uploaded[:7]
        rest = iter(uploaded[7:])
        layout = AttentionLayout(rows, self._pages.tensor, pieces, merges, tiles)
        batch = Batch(
            sources, positions, places, self.last_tokens, layout, scored if len(scored) else None
        )
        if self._window_pages:
            places, pieces, merges, tiles = islice(rest, 4)
            table = self._window_pages.tensor
            layout = AttentionLayout(rows, table, pieces, merges, tiles, self._window)
            batch.windowed = places, layout
        if self._states:
            batch.states = StateLayout(*islice(rest, len(StateLayout._fields)))
        if self._grid:
            batch.rope_positions = next(rest)
        if self._two_way:
            batch.attention.visible_ends = layout.visible_ends = next(rest, None)
        return batch

    def _attention_work(self, rows: Rows, decoding_room: int, window: int = 0) -> list[Ints]:
        if not self._takes_work_lists:
            return [_NO_TOKENS] * 3
        pieces, merges = decode_attention.plan_pieces(rows, self._cut_budget, decoding_room, window)
        prefills = rows.decoding < len(rows.counts)
        tile_queries = prefill_attention.tile_queries(*self._head_format) if prefills else 1
        return [pieces, merges, prefill_attention.plan_tiles(rows, tile_queries)]


def _has_rope_axes(spec: ModelSpec) -> bool:
    ropes = (layer.mixer.rope for layer in spec.layers if isinstance(layer.mixer, AttentionSpec))
    return any(rope and rope.axis_pairs for rope in ropes)
