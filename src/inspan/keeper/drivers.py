"""Making memory that a descriptor stands for, and mapping it. No torch.

The memory lasts as long as any process has the descriptor or a mapping. Calls raise MemoryError
when there is no room, and OSError otherwise.
"""

import ctypes
import errno
import mmap
import os
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Protocol

GRAIN = 2 << 20  # of addresses and sizes: a GPU's page, and a CPU's huge one
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = c_void_p
_CLOSE_ON_EXEC = 1
_MAP_FIXED = 0x10
_COLLAPSE = 25
_NO_ACCESS, _READ, _READ_WRITE = 0, 1, 3  # the same for Linux, CUDA and HIP
_OUT_OF_MEMORY = 2  # in CUDA and HIP
_PINNED = _AS_DESCRIPTOR = _ON_DEVICE = 1
_COMPUTE_MODE = 20
_NO_FLAGS = c_uint64(0)
_HIP_TAKING_VALUES = 70100000  # earlier ones take a pointer to the descriptor


class Driver(Protocol):
    def reserve(self, size: int) -> int:
        """The first of so many addresses, with nothing behind them."""

    def create(self, size: int) -> int:
        """The descriptor of new memory."""

    def map(self, address: int, size: int, descriptor: int) -> None:
        """It cannot be used before `protect`."""

    def protect(self, address: int, size: int, is_writable: bool) -> None: ...

    def unmap(self, address: int, size: int) -> None:
        """The addresses stay reserved."""

    def copy(self, target: int, source: int, size: int) -> None:
        """Between this memory and the process's own, in either direction."""


def open_driver(library: str, device: int) -> Driver:
    """Without a library, that of the host's memory."""
    return GpuDriver(library, device) if library else HostDriver()


def new_memory(size: int) -> int:
    """A descriptor of zeroed host memory, which is taken only as it is touched."""
    descriptor: int = _libc.memfd_create(b"inspan", _CLOSE_ON_EXEC)  # conda's Pythons lack it
    if descriptor < 0:
        raise _os_error()
    os.ftruncate(descriptor, size)
    return descriptor


def use_huge_pages(address: int, size: int) -> None:
    """Takes the memory now. Linux gives shared memory small pages, which are slower to stream."""
    for start in range(address, address + size, GRAIN):
        ctypes.string_at(start, 1)  # an empty run is passed over
    _libc.madvise(c_void_p(address), c_size_t(size), _COLLAPSE)  # refused before Linux 6.1


class HostDriver:
    def reserve(self, size: int) -> int:
        start = _mmap(0, size + GRAIN, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        return start + -start % GRAIN

    def create(self, size: int) -> int:
        return new_memory(size)

    def map(self, address: int, size: int, descriptor: int) -> None:
        _mmap(address, size, mmap.MAP_SHARED | _MAP_FIXED, descriptor)

    def protect(self, address: int, size: int, is_writable: bool) -> None:
        if _libc.mprotect(c_void_p(address), c_size_t(size), _READ_WRITE if is_writable else _READ):
            raise _os_error()

    def unmap(self, address: int, size: int) -> None:
        _mmap(address, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1)

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)


class _Properties(ctypes.Structure):
    _fields_ = (
        ("kind", c_int),
        ("handles", c_int),
        ("place", c_int),
        ("device", c_int),
        ("unused", c_uint64 * 2),
    )


class GpuDriver:
    """CUDA's virtual memory calls, which HIP has under its own prefix."""

    def __init__(self, library: str, device: int) -> None:
        self._library = ctypes.CDLL(library)
        self._is_hip = hasattr(self._library, "hipInit")
        self._device = device
        self._call("Init", 0)
        if self._is_hip:
            self._call("SetDevice", device)
            self._call("RuntimeGetVersion", byref(version := c_int()))
            self._takes_values = version.value >= _HIP_TAKING_VALUES
        else:
            self._call("DeviceGetAttribute", byref(mode := c_int()), _COMPUTE_MODE, device)
            if mode.value:  # a context here would lock the worker out
                raise OSError("the card's compute mode allows only one process")
            self._call("DevicePrimaryCtxRetain", byref(context := c_void_p()), device)
            self._call("CtxSetCurrent", context)
            self._takes_values = True

    def reserve(self, size: int) -> int:
        address = c_uint64()
        self._call(
            "MemAddressReserve", byref(address), c_size_t(size), c_size_t(GRAIN), None, _NO_FLAGS
        )
        return address.value

    def create(self, size: int) -> int:
        properties = _Properties(_PINNED, _AS_DESCRIPTOR, _ON_DEVICE, self._device)
        handle, descriptor = c_void_p(), c_int()
        self._call("MemCreate", byref(handle), c_size_t(size), byref(properties), _NO_FLAGS)
        self._call(
            "MemExportToShareableHandle", byref(descriptor), handle, _AS_DESCRIPTOR, _NO_FLAGS
        )
        self._call("MemRelease", handle)
        return descriptor.value

    def map(self, address: int, size: int, descriptor: int) -> None:
        given = c_void_p(descriptor) if self._takes_values else byref(c_int(descriptor))
        handle = c_void_p()
        self._call("MemImportFromShareableHandle", byref(handle), given, _AS_DESCRIPTOR)
        self._call("MemMap", c_void_p(address), c_size_t(size), c_size_t(0), handle, _NO_FLAGS)
        self._call("MemRelease", handle)

    def protect(self, address: int, size: int, is_writable: bool) -> None:
        access = (c_int * 3)(_ON_DEVICE, self._device, _READ_WRITE if is_writable else _READ)
        self._call("MemSetAccess", c_void_p(address), c_size_t(size), access, c_size_t(1))

    def unmap(self, address: int, size: int) -> None:
        self._call("MemUnmap", c_void_p(address), c_size_t(size))

    def copy(self, target: int, source: int, size: int) -> None:
        by_address = (4,) if self._is_hip else ()  # the direction follows from the pointers
        self._call("Memcpy", c_void_p(target), c_void_p(source), c_size_t(size), *by_address)
        self._call("DeviceSynchronize" if self._is_hip else "CtxSynchronize")

    def _call(self, name: str, *arguments: object) -> None:
        name = ("hip" if self._is_hip else "cu") + name
        if not hasattr(self._library, name):
            raise OSError(f"the driver has no {name}")
        if (code := getattr(self._library, name)(*arguments)) == _OUT_OF_MEMORY:
            raise MemoryError(f"{name} found no room")
        if code:
            raise OSError(f"{name} failed with error {code}")


def _mmap(address: int, size: int, flags: int, descriptor: int) -> int:
    start: int = _libc.mmap(
        c_void_p(address), c_size_t(size), _NO_ACCESS, flags, descriptor, c_size_t(0)
    )
    if start == c_void_p(-1).value:
        raise _os_error()
    return start


def _os_error() -> OSError:
    number = ctypes.get_errno() or errno.EIO
    return OSError(number, os.strerror(number))
