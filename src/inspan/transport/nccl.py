"""Collectives by the NCCL or RCCL that PyTorch has loaded.

It is called directly: PyTorch's process group would add a store that listens for anyone, and a
watchdog thread that aborts the process. Every call goes on the current stream, since communicators
that run in no fixed order can deadlock.
"""

import ctypes
import functools
import os
import re
from collections.abc import MutableMapping, Sequence
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from inspan.core.errors import Cause, InspanError
from inspan.core.protocol.ranks import Placement
from inspan.diagnosis.recognise import recognise
from inspan.transport.wires.bootstrap import Bootstrap

_TYPES = {torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bfloat16: 9}
_BYTE = 1
_SUM = 0
_NAME = "RCCL" if torch.version.hip else "NCCL"
_FILE = "librccl.so.1" if torch.version.hip else "libnccl.so.2"
_REMOTE_ERROR = 6


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class NcclGroup:
    def __init__(self, bootstrap: Bootstrap, ranks: Sequence[int]) -> None:
        prepare_environment(os.environ, bootstrap.placement)
        self._group_rank = ranks.index(bootstrap.placement.rank)
        self._communicator = c_void_p()
        if self._group_rank == 0:
            _call("ncclGetUniqueId", byref(unique := _UniqueId()))
            bootstrap.put("id", bytes(unique))
        unique = _UniqueId.from_buffer_copy(bootstrap.get("id"))
        _call("ncclCommInitRank", byref(self._communicator), len(ranks), unique, self._group_rank)

    def all_reduce(self, x: Tensor) -> None:
        self._enqueue("ncclAllReduce", _at(x), _at(x), c_size_t(x.numel()), _TYPES[x.dtype], _SUM)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        self._enqueue("ncclAllGather", _at(x), _at(out), c_size_t(x.nbytes), _BYTE)

    def gather(self, x: Tensor, out: Tensor | None) -> None:
        if out is None:
            self._enqueue("ncclSend", _at(x), c_size_t(x.nbytes), _BYTE, 0)
            return
        out[0] = x
        _call("ncclGroupStart")
        for peer in range(1, len(out)):
            self._enqueue("ncclRecv", _at(out[peer]), c_size_t(x.nbytes), _BYTE, peer)
        _call("ncclGroupEnd")

    def send(self, x: Tensor) -> None:
        self._enqueue("ncclSend", _at(x), c_size_t(x.nbytes), _BYTE, 1 - self._group_rank)

    def receive(self, into: Tensor) -> None:
        self._enqueue("ncclRecv", _at(into), c_size_t(into.nbytes), _BYTE, 1 - self._group_rank)

    def check(self) -> None:
        _call("ncclCommGetAsyncError", self._communicator, byref(code := c_int()))
        if code.value:
            raise _failure("a collective", code.value)

    def _enqueue(self, function: str, *arguments: object) -> None:
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        _call(function, *arguments, self._communicator, stream)


def prepare_environment(environ: MutableMapping[str, str], placement: Placement) -> None:
    if not placement.spans_machines:  # the library's sockets check no secret
        for name in ("NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY", "NCCL_COMM_ID"):
            environ.pop(name, None)
    environ.setdefault("NCCL_SOCKET_IFNAME", f"={placement.own.interface}")
    # Graphs and eager calls share a communicator, for which RCCL by default is not ready.
    environ.setdefault("NCCL_GRAPH_MIXING_SUPPORT", "1")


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
        library = ctypes.CDLL(loaded[0] if loaded else _FILE)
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
    """The last error is the process's last warning, which may be an old and harmless one."""
    said = (_library().ncclGetErrorString(code), _library().ncclGetLastError(None))
    detail = ". Its last warning: ".join(part.decode(errors="replace") for part in said if part)
    return explain(f"{where}: {detail.strip()}", code)


def _at(x: Tensor) -> c_void_p:
    return c_void_p(x.data_ptr())
