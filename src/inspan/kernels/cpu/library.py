"""The compiled library, and how tensors are handed to it."""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from inspan.kernels.cpu.build_cache import load_or_build
from inspan.kernels.cpu.compiler import Compiler

FORMATS = {  # as in formats.h
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.float8_e4m3fn: 3,
    torch.float8_e5m2: 4,
}


class Library:
    def __init__(self, threads: int) -> None:
        """Calls keep the GIL, as the C side's threads serve one kernel at a time."""
        self._library = load_or_build(Compiler.find())
        self.function("start_threads", pointers=0, integers=1)(threads)

    def function(
        self, name: str, pointers: int, integers: int, floats: int = 0
    ) -> Callable[..., bool]:
        """Every kernel takes its arguments in this order, and returns false if memory ran out."""
        function = self._library[name]
        # ctypes converts an int to a pointer faster than to an int64, and both are passed alike.
        function.argtypes = [ctypes.c_void_p] * (pointers + integers) + [ctypes.c_float] * floats
        function.restype = ctypes.c_bool
        return function


def address(tensor: Tensor, dtype: torch.dtype) -> int:
    """C would read past a tensor of another type or layout, with no error."""
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(f"Expected contiguous {dtype}, not {tensor.dtype} by {tensor.stride()}.")
    return tensor.data_ptr()
