"""Collectives by the NCCL or RCCL that PyTorch has loaded.

It is called directly, on the current stream. PyTorch's process group would add a store that
listens for anyone, and a watchdog thread that aborts the process.
"""

import ctypes
import functools
import os
import re
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from inspan.core.errors import Cause, InspanError
from inspan.diagnosis.recognise import recognise
from inspan.transport.wires.meeting import Meeting

_TYPES = {torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bfloat16: 9}
_BYTE = 1
_SUM = 0
_NAME = "RCCL" if torch.version.hip else "NCCL"
_REMOTE_ERROR = 6


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class NcclGroup:
    def __init__(self, meeting: Meeting, ranks: Sequence[int]) -> None:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={meeting.placement.seat.interface}")
        self._member = ranks.index(meeting.placement.rank)
        self._sending = torch.cuda.Stream()
        self._communicator = c_void_p()
        if self._member == 0:
            _call("ncclGetUniqueId", byref(unique := _UniqueId()))
            meeting.put("id", bytes(unique))
        unique = _UniqueId.from_buffer_copy(meeting.get("id"))
        _call("ncclCommInitRank", byref(self._communicator), len(ranks), unique, self._member)

    def all_reduce(self, x: Tensor) -> None:
        self._enqueue("ncclAllReduce", _at(x), _at(x), c_size_t(x.numel()), _TYPES[x.dtype], _SUM)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        self._enqueue("ncclAllGather", _at(x), _at(out), c_size_t(x.nbytes), _BYTE)

    def send(self, x: Tensor) -> None:
        """A copy waits for the receiver on a stream of its own."""
        copy = x.clone()
        copy.record_stream(self._sending)
        self._sending.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._sending):
            self._enqueue("ncclSend", _at(copy), c_size_t(x.nbytes), _BYTE, 1 - self._member)

    def receive(self, into: Tensor) -> None:
        self._enqueue("ncclRecv", _at(into), c_size_t(into.nbytes), _BYTE, 1 - self._member)

    def check(self) -> None:
        _call("ncclCommGetAsyncError", self._communicator, byref(code := c_int()))
        if code.value:
            raise _failure("a collective", code.value)

    def _enqueue(self, function: str, *arguments: object) -> None:
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        _call(function, *arguments, self._communicator, stream)


def library_version() -> str:
    """With the file's name, since good and bad builds can share a number."""
    try:
        _call("ncclGetVersion", byref(code := c_int()))
    except InspanError:
        return "none"
    major, minor, patch = code.value // 10000, code.value // 100 % 100, code.value % 100
    return f"{major}.{minor}.{patch} ({Path(_library()._name).name})"


def explain(problem: str, code: int) -> InspanError:
    seen = f"{_NAME} failed in {problem.rstrip('. ')}."
    platform = f"rocm{torch.version.hip}\n" if torch.version.hip else ""  # RCCL may say "Cuda"
    if known := recognise(platform + seen):
        return InspanError(known.cause, seen, known.fix)
    if code == _REMOTE_ERROR:
        fix = "Look in the log for how the other ranks ended, and allow all TCP between machines."
        return InspanError(Cause.PEER_UNREACHABLE, seen, fix)
    fix = f"Try a PyTorch with another {_NAME}. NCCL_DEBUG=INFO shows more."
    return InspanError(Cause.COLLECTIVE_LIBRARY_BUG, seen, fix)


@functools.cache
def _library() -> ctypes.CDLL:
    loaded = re.search(
        r"/.*/lib[nr]ccl(-[0-9a-f]+)?\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.M
    )
    try:
        library = ctypes.CDLL(loaded[0] if loaded else f"lib{_NAME.lower()}.so")
        library.ncclGetErrorString.restype = library.ncclGetLastError.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        raise InspanError(
            Cause.MISSING_MODULE,
            f"This PyTorch has no usable {_NAME}: {error}.",
            f"Install a build of PyTorch that comes with {_NAME}.",
        ) from None
    return library


def _call(function: str, *arguments: object) -> None:
    if code := getattr(_library(), function)(*arguments):
        raise _failure(function, code)


def _failure(where: str, code: int) -> InspanError:
    detail = _library().ncclGetLastError(None) or _library().ncclGetErrorString(code)
    return explain(f"{where}: {detail.decode(errors='replace').strip()}", code)


def _at(x: Tensor) -> c_void_p:
    return c_void_p(x.data_ptr())
