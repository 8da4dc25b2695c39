"""Attention over the paged cache. `kernels.attention.paged` has the contract."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, float32, int32

from inspan.kernels.attention.paged_cache import NO_EXTRAS, AttentionLayout, HeadExtras, LayerCache
from inspan.kernels.cpu.library import FORMATS, Library, address

_NO_WINDOW = 2**31 - 1
_MOST_DECODED = 12  # tokens of a row. With fewer, most of the prefill kernel's lanes would idle


class _Run(NamedTuple):
    """Rows that follow each other and take the same kernel. For decoding, each token is a row."""

    decoding: bool
    first_token: int
    rows: int
    columns: list[int]  # the addresses of their slots, starts and counts
    held: np.ndarray  # which lie here


def _runs(layout: AttentionLayout) -> Iterator[_Run]:
    """Worked out once a step, as it would cost every layer more than a short context does."""
    most = _MOST_DECODED if layout.visible_ends is None else 1
    for decoding, group in groupby(layout.rows.tolist(), lambda row: row[1] <= most):
        rows = list(group)
        parts = [(slot, start, count) for _, count, slot, start in rows]
        if decoding:
            parts = [(slot, start + n, 1) for slot, start, count in parts for n in range(count)]
        if parts:
            held = np.array(parts, np.int32).T.copy()
            yield _Run(decoding, rows[0][0], len(parts), [one.ctypes.data for one in held], held)


class Attention:
    def __init__(self, library: Library) -> None:
        self._decode = library.function("decode_attention", pointers=8, integers=8, floats=3)
        self._prefill = library.function("prefill_attention", pointers=10, integers=8, floats=3)
        self._rows: Tensor | None = None
        self._sees_ahead = False
        self._runs: list[_Run] = []

    def __call__(
        self,
        queries: Tensor,
        cache: LayerCache,
        layout: AttentionLayout,
        extras: HeadExtras = NO_EXTRAS,
    ) -> Tensor:
        sees_ahead = layout.visible_ends is not None
        if self._rows is not layout.rows or self._sees_ahead != sees_ahead:
            self._rows, self._sees_ahead, self._runs = layout.rows, sees_ahead, list(_runs(layout))
        _, heads, head_size = queries.shape
        _, kv_heads, page_size, _ = cache.keys.shape
        queries, stored, table = queries.contiguous(), cache.keys.dtype, layout.page_table
        out = torch.empty_like(queries)
        inputs = (
            None if extras.sinks is None else address(extras.sinks, float32),
            address(cache.keys, stored),
            address(cache.values, stored),
            address(table, int32),
        )
        window = layout.window or _NO_WINDOW
        shape = (heads, kv_heads, head_size, page_size, table.shape[1], window, FORMATS[stored])
        scales = cache.key_scale * head_size**-0.5, cache.value_scale, extras.cap
        for decoding, first, rows, columns, _ in self._runs:
            skipped = first * heads * head_size * 4
            source, target = address(queries, float32) + skipped, out.data_ptr() + skipped
            if decoding:
                done = self._decode(source, *inputs, *columns[:2], target, rows, *shape, *scales)
            else:
                ends = layout.visible_ends
                own = None if ends is None else address(ends, int32) + first * 4
                done = self._prefill(source, *inputs, *columns, own, target, rows, *shape, *scales)
            if not done:
                raise MemoryError
        return out if extras.gates is None else out.mul_(extras.gates.sigmoid())
