"""A pool's pages in host memory, which is taken a chunk at a time."""

import contextlib
import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from inspan.core.host_memory import host_memory
from inspan.kernels.toolchain import ceil_div

_CHUNK_BYTES = 32 << 20
_STRIPES = 4  # Linux fills one shared mapping no faster from several threads
_RESERVE_SHARE = 0.1  # of main memory, that stays free
_PORTABLE = 1


class HostPages:
    """`memory` makes the mapping for a stripe of a size. Nothing touches it before `prepare`."""

    def __init__(
        self,
        pages: int,
        page_bytes: int,
        memory: Callable[[int, int], mmap.mmap],
        pins_for: torch.device | None,
    ) -> None:
        self.page_bytes = page_bytes
        self._per_chunk = max(min(_CHUNK_BYTES // page_bytes, pages), 1)
        used = self._per_chunk * page_bytes
        self._chunk_bytes = used + -used % mmap.PAGESIZE
        chunks = ceil_div(pages, self._per_chunk)
        size = ceil_div(chunks, _STRIPES) * self._chunk_bytes
        self._stripes = [memory(stripe, size) for stripe in range(min(chunks, _STRIPES))]
        self._pins_for = pins_for
        self._chunks: dict[int, Tensor] = {}  # each [pages, bytes]
        self._preparing = threading.Lock()

    def prepare(self, pages: Sequence[int], leaves: int | None) -> list[int]:
        """Those that have no memory, since it would leave less free than the reserve and `leaves`.

        With None, they hold something already.
        """
        with self._preparing:
            new = sorted({page // self._per_chunk for page in pages} - self._chunks.keys())
            if new and leaves is not None:
                free, total = host_memory()
                room = int(free - total * _RESERVE_SHARE - leaves) // self._chunk_bytes
                del new[max(room, 0) :]
            wholes = list(map(self._whole, new))
            if self._pins_for and wholes:
                with ThreadPoolExecutor(_STRIPES) as threads:
                    list(threads.map(self._pin, wholes))
            for chunk, whole in zip(new, wholes, strict=True):
                used = whole[: self._per_chunk * self.page_bytes]
                self._chunks[chunk] = used.view(self._per_chunk, -1)
        return [page for page in pages if page // self._per_chunk not in self._chunks]

    def runs(self, pages: Sequence[int]) -> Iterator[tuple[slice, Tensor]]:
        """Those that lie end to end: which they are, and their bytes."""
        start = 0
        for end, page in enumerate([*pages[1:], 0], 1):
            if page != pages[end - 1] + 1 or page % self._per_chunk == 0:
                chunk, first = divmod(pages[start], self._per_chunk)
                yield slice(start, end), self._chunks[chunk][first : first + end - start]
                start = end

    def bytes_of(self, page: int) -> Tensor:
        return self._chunks[page // self._per_chunk][page % self._per_chunk]

    def _whole(self, chunk: int) -> Tensor:
        place, stripe = divmod(chunk, _STRIPES)
        memory, size = self._stripes[stripe], self._chunk_bytes
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE, place * size, size)
        return torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=place * size)

    def _pin(self, whole: Tensor) -> None:
        """It is filled first, as the driver would do so under a lock that steps need too."""
        firsts = whole.numpy()[:: mmap.PAGESIZE]
        np.bitwise_or(firsts, 0, out=firsts)
        torch.cuda.set_device(self._pins_for)
        if int(torch.cuda.cudart().cudaHostRegister(whole.data_ptr(), len(whole), _PORTABLE)):
            # Copies work without it, more slowly. A launch takes this thread's error away.
            with contextlib.suppress(RuntimeError):
                torch.zeros(1, device=self._pins_for).add_(1)
