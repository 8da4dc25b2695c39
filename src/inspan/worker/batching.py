"""From a StepPlan to the tensors of a Batch."""

import numpy as np
import torch
from torch import Tensor

from inspan.core.messages import Capacity
from inspan.core.step import StepPlan
from inspan.kernels import decode_attention, prefill_attention
from inspan.kernels.paged_cache import AttentionLayout, Ints, Rows, spread
from inspan.kernels.suite import TRITON
from inspan.kernels.toolchain import ceil_div
from inspan.model.attention import Attention
from inspan.model.batch import Batch
from inspan.worker.device import Device
from inspan.worker.transfer import Packet, upload

_NO_TOKENS = np.zeros(0, np.int32)


class Batcher:
    """Holds each slot's known tokens and page table, so that a plan need carry only changes."""

    def __init__(self, device: Device, attention: Attention, limits: Capacity, window: int) -> None:
        slots, length, page_size = limits.max_num_seqs, limits.max_model_len, limits.page_size
        self._place = device.place
        self._page_size = page_size
        self._window = window
        self.known_tokens = [_NO_TOKENS] * slots
        self._known_lengths = np.zeros(slots, np.int32)
        self._sources = -1 - np.arange(slots, dtype=np.int32)  # of each slot's next token
        self._host_table = np.zeros((slots, ceil_div(length, page_size)), np.int32)
        self._page_table = torch.from_numpy(self._host_table).to(device.place)  # shared on a CPU
        self.last_tokens = torch.zeros(slots, dtype=torch.int32, device=device.place)
        self._cut_budget = decode_attention.cut_budget(device.processors, attention.kv_heads or 1)
        self._takes_work_lists = device.kernels is TRITON
        self._head_format = attention.head_size, device.dtype.itemsize

    def record(self, plan: StepPlan) -> Rows:
        for admission in plan.admissions:
            self.known_tokens[admission.slot] = np.array(admission.tokens, np.int32)
            self._known_lengths[admission.slot] = len(admission.tokens)
        if plan.tokens:
            self._sources[plan.slots] = plan.tokens
        if plan.grants:
            self._grant_pages(plan)
        return Rows(*np.array([plan.slots, plan.starts, plan.counts], np.int32))

    def reaches_end(self, rows: Rows) -> np.ndarray:
        """For each row, whether it computes its last known token, and so yields a new one."""
        return rows.starts + rows.counts >= self._known_lengths[rows.slots]

    def pack(self, rows: Rows, padded_rows: int | None = None) -> Packet:
        """With `padded_rows`, for a step that only decodes, the shapes depend on that alone."""
        owners, index = spread(rows.counts)
        slots, positions = rows.slots[owners], rows.starts[owners] + index
        pages, offsets = np.divmod(positions, self._page_size)
        per_token = np.zeros((3, padded_rows or len(slots)), np.int32)
        sources, padded_positions, places = per_token
        sources[: len(slots)] = self._sources[slots]
        padded_positions[: len(slots)] = positions
        places[: len(slots)] = self._host_table[slots, pages] * self._page_size + offsets
        places[len(slots) :] = -1
        first_tokens = rows.first_tokens
        for row in np.flatnonzero(rows.starts < self._known_lengths[rows.slots]):
            start, count, first = rows.starts[row], rows.counts[row], first_tokens[row]
            sources[first : first + count] = self.known_tokens[rows.slots[row]][start:][:count]
        scored = first_tokens + rows.counts - 1 if len(slots) > len(rows.slots) else _NO_TOKENS
        work = self._attention_work(rows, padded_rows or rows.decoding)
        if self._window:
            work += self._attention_work(rows, padded_rows or rows.decoding, self._window)
        return Packet([sources, padded_positions, places, scored, *work], self._place)

    def batch(self, rows: Rows, uploaded: list[Tensor]) -> Batch:
        sources, positions, places, scored, *work = uploaded
        layout = AttentionLayout(rows, self._page_table, work[0], work[1], work[2])
        windowed = None
        if self._window:
            pieces, merges, tiles = work[3:]
            windowed = (
                places,
                AttentionLayout(rows, self._page_table, pieces, merges, tiles, self._window),
            )
        return Batch(
            sources,
            positions,
            places,
            self.last_tokens,
            layout,
            scored if len(scored) else None,
            windowed,
        )

    def _attention_work(self, rows: Rows, decoding_room: int, window: int = 0) -> list[Ints]:
        if not self._takes_work_lists:
            return [_NO_TOKENS] * 3
        pieces, merges = decode_attention.plan_pieces(rows, self._cut_budget, decoding_room, window)
        prefills = rows.decoding < len(rows.counts)
        tile_queries = prefill_attention.tile_for(*self._head_format).queries if prefills else 1
        return [pieces, merges, prefill_attention.plan_tiles(rows, tile_queries)]

    def _grant_pages(self, plan: StepPlan) -> None:
        width = self._host_table.shape[1]
        cells: list[int] = []
        pages: list[int] = []
        for grant in plan.grants:
            first = grant.slot * width + grant.first
            cells += range(first, first + len(grant.pages))
            pages += grant.pages
        update = np.array([cells, pages], np.int32)
        self._host_table.reshape(-1)[update[0]] = update[1]
        if self._page_table.is_cuda:
            device_cells, device_pages = upload(list(update), self._place)
            self._page_table.view(-1)[device_cells] = device_pages
