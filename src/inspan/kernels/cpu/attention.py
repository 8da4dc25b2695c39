"""Attention over the paged cache. `kernels.attention` has the contract."""

import numpy as np
import torch
from torch import Tensor, float32, int32

from inspan.kernels.cpu.library import FORMATS, Library, address
from inspan.kernels.paged_cache import NO_EXTRAS, AttentionLayout, HeadExtras, LayerCache

_NO_WINDOW = 2**31 - 1


class _Step:
    """Worked out once a step, as NumPy would cost every layer more than a short context does."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows
        self._columns = rows.numpy().T[[2, 3, 1]].copy()
        longer = np.flatnonzero(self._columns[2] > 1)
        self.decoding = int(longer[0]) if len(longer) else len(rows)
        self.slots, self.starts, self.counts = (column.ctypes.data for column in self._columns)


class Attention:
    def __init__(self, library: Library) -> None:
        self._decode = library.function("decode_attention", pointers=8, integers=8, floats=3)
        self._prefill = library.function("prefill_attention", pointers=10, integers=9, floats=3)
        self._step: _Step | None = None

    def __call__(
        self,
        queries: Tensor,
        cache: LayerCache,
        layout: AttentionLayout,
        extras: HeadExtras = NO_EXTRAS,
    ) -> Tensor:
        step = self._step
        if step is None or step.rows is not layout.rows:
            step = self._step = _Step(layout.rows)
        _, heads, head_size = queries.shape
        _, kv_heads, page_size, _ = cache.keys.shape
        queries, stored, table = queries.contiguous(), cache.keys.dtype, layout.page_table
        out = torch.empty_like(queries)
        inputs = (
            address(queries, float32),
            None if extras.sinks is None else address(extras.sinks, float32),
            address(cache.keys, stored),
            address(cache.values, stored),
            address(table, int32),
            step.slots,
            step.starts,
        )
        window = layout.window or _NO_WINDOW
        shape = (heads, kv_heads, head_size, page_size, table.shape[1], window, FORMATS[stored])
        scales = cache.key_scale * head_size**-0.5, cache.value_scale, extras.cap
        ends = None if layout.visible_ends is None else address(layout.visible_ends, int32)
        decoding, rows = step.decoding, len(step.rows)
        if decoding and not self._decode(*inputs, out.data_ptr(), decoding, *shape, *scales):
            raise MemoryError
        if rows > decoding and not self._prefill(
            *inputs, step.counts, ends, out.data_ptr(), decoding, rows, *shape, *scales
        ):
            raise MemoryError
        return out if extras.gates is None else out.mul_(extras.gates.sigmoid())
