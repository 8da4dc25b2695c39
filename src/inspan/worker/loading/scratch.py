"""Giving back the memory that conversions used, which allocators would otherwise keep."""

import ctypes
from collections.abc import Callable

import torch

_RUN_BYTES = 8 << 20
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)  # only glibc has it


def release_scratch(device: torch.device) -> None:
    _trim_heap(0)
    if device.type == "cuda":
        torch.cuda.empty_cache()


def trimming(on_bytes: Callable[[int], None]) -> Callable[[int], None]:
    """For loading on the CPU, where the holes between weights would grow as large as they are."""
    since_trim = 0

    def advance(size: int) -> None:
        nonlocal since_trim
        since_trim += size
        if since_trim >= _RUN_BYTES:
            since_trim = 0
            _trim_heap(0)
        on_bytes(size)

    return advance
