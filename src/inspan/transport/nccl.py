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
from inspan.transport.wires.meeting import Meeting

_TYPES = {torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bfloat16: 9}
_BYTE = 1
_SUM = 0
_NAME = "RCCL" if torch.version.hip else "NCCL"
_SYMPTOMS = {
    "Duplicate GPU|same GPU": (Cause.VISIBLE_DEVICES_CONFLICT, "Give each rank its own GPU."),
    "invalid device function|invalid kernel file|no kernel image": (
        Cause.GPU_ARCH_MISSING,
        f"Install a build of PyTorch whose {_NAME} has code for this card.",
    ),
    "in the present state": (
        Cause.PCIE_ATOMICS_MISSING,
        "Move the card to a slot on the processor's own lanes, or use the RCCL of ROCm 7.2.0.",
    ),
    "Ipc|peer access": (
        Cause.P2P_BROKEN,
        "Turn ACS off or boot with iommu=pt. On AMD, install amdgpu-dkms.",
    ),
    "/dev/shm": (Cause.SHM_TOO_SMALL, "Start the container with --ipc=host or --shm-size=1g."),
    "ibv_|NET/IB": (Cause.RDMA_MISCONFIGURED, "Unset NCCL_IB_GID_INDEX, and check NCCL_IB_HCA."),
    "no socket interface": (Cause.WRONG_INTERFACE, "Correct or unset NCCL_SOCKET_IFNAME."),
    "[Ss]ocket|remote process": (Cause.PEER_UNREACHABLE, "Allow all TCP between the machines."),
    "out of memory": (Cause.GPU_OUT_OF_MEMORY, "Free some of the GPU's memory."),
    "": (
        Cause.COLLECTIVE_LIBRARY_BUG,
        f"Try a PyTorch with another {_NAME}. NCCL_DEBUG=INFO shows more.",
    ),
}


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


def explain(problem: str) -> InspanError:
    cause, fix = next(found for sign, found in _SYMPTOMS.items() if re.search(sign, problem))
    return InspanError(cause, f"{_NAME} failed in {problem.rstrip('. ')}.", fix)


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
    return explain(f"{where}: {detail.decode(errors='replace').strip()}")


def _at(x: Tensor) -> c_void_p:
    return c_void_p(x.data_ptr())
