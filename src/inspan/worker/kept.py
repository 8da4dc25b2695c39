"""The tensors that outlive this worker: weights, the pools' pages, and named host memory.

A spare builds the model as the first worker did, and is given the same memory in the same order.
It can only read that during its start, so nothing in it can disturb the one that serves.
"""

import contextlib
import hashlib
import math
import mmap
from collections.abc import Callable, Iterator, Sequence

import psutil
import torch
from torch import Tensor

from inspan.core.errors import Cause, InspanError
from inspan.core.ipc.process import allow_many_connections
from inspan.core.protocol.keeping import Kept, Resume
from inspan.core.protocol.offload import OffloadPlan
from inspan.keeper.drivers import open_driver, use_huge_pages
from inspan.keeper.link import CACHE, HOST, TIER, WEIGHTS, KeeperLink, keeper_failed
from inspan.keeper.region import Region, has_named_memory, named_memory
from inspan.worker.device import Device

_PORTABLE_AND_MAPPED = 3
_MOST_STAYING_BYTES = 1 << 30  # of tensors that are not kept, and so stay on the card in a sleep
_RUN_BYTES = 256 << 20  # that are summed or copied between two signs of life


def gpu_library() -> str:
    """That which has the calls for virtual memory, or nothing on a CPU."""
    if not torch.cuda.is_available():
        return ""
    if not torch.version.hip:
        return "libcuda.so.1"
    loaded = (mapping.path for mapping in psutil.Process().memory_maps())
    return next((path for path in loaded if "libamdhip64" in path), "libamdhip64.so")


class KeptMemory:
    """Without a keeper, all of it is the worker's own. `inherited` makes this a spare's."""

    def __init__(
        self,
        device: Device,
        keeper: KeeperLink | None = None,
        inherited: Kept | None = None,
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        self.is_kept = keeper is not None
        self.is_spare = inherited is not None
        self._device = device
        self._keeper = keeper
        self._tick = tick
        self._fingerprint = inherited.fingerprint if inherited else ""
        self._sizes = hashlib.sha256()
        self._host: list[Tensor] = []  # for good, as the GPU has its addresses
        self._constants: list[Tensor] = []
        self._filled: list[range] = []
        self._parked: Tensor | None = None
        self._is_parked = False
        if keeper:
            allow_many_connections()  # each mapping of named memory holds a descriptor
            most = device.memory().total
            with _explained():
                driver = open_driver(gpu_library(), device.torch_device.index or 0)
                self._weights = Region(driver, keeper, WEIGHTS, most, self.is_spare)
                self._cache = Region(driver, keeper, CACHE, most, self.is_spare)

    @property
    def weight_bytes(self) -> int:
        """On the device, which a spare does not take again."""
        return self._weights.used if self.is_kept else 0

    @property
    def unparked_bytes(self) -> int:
        """Of host memory, that the next sleep takes."""
        return self.weight_bytes if self._has_own_memory and self._parked is None else 0

    def weight(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """It cannot be written after `seal`, nor ever if `is_filled`."""
        if not self.is_kept or device != self._device.torch_device:
            return torch.empty(shape, dtype=dtype, device=device)
        self._sizes.update(repr((list(shape), dtype)).encode())
        region, before = self._weights, self._weights.size
        tensor = self._tensor(region, shape, dtype)
        if not self._device.is_gpu:
            use_huge_pages(region.address + before, region.size - before)
        return tensor

    def pages(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if not self.is_kept:
            return torch.empty(shape, dtype=dtype, device=self._device.torch_device)
        return self._tensor(self._cache, shape, dtype)

    def host(self, name: str, size: int, is_constant: bool) -> tuple[Tensor, bool]:
        """Bytes that the GPU can reach, and whether they are fresh, and so all zeros.

        They outlast a sleep too. What is constant is filled while loading, if fresh, and is checked
        with the weights. The rest must not be written during a start, as another worker may serve.
        """
        with _explained():
            memory, is_fresh = named_memory(self._keeper, HOST + name, size + -size % 8 or 8)
        whole = self._registered(memory, is_fresh)
        self._host.append(whole)
        if is_constant:
            self._constants.append(whole)
            if not is_fresh:
                self._filled.append(range(whole.data_ptr(), whole.data_ptr() + len(whole)))
        return whole[:size], is_fresh

    def has_host(self, name: str, size: int) -> bool:
        """Whether `host` would take no new memory."""
        with _explained():
            return has_named_memory(self._keeper, HOST + name, size + -size % 8 or 8)

    def tier(self, pool: int, stripe: int, size: int) -> mmap.mmap:
        """As `host`, but untouched, and for the caller to pin."""
        with _explained():
            return named_memory(self._keeper, f"{TIER}{pool}.{stripe}", size)[0]

    def is_filled(self, tensor: Tensor) -> bool:
        """Whether an earlier worker has loaded it."""
        address = tensor.untyped_storage().data_ptr() if self.is_kept else 0
        if self.is_spare and address in self._weights:
            return True
        return any(address in run for run in self._filled)

    def seal(self) -> None:
        """Once all weights are loaded. A stray write then faults, and does not change them."""
        if not self.is_kept:
            return
        found = self._take_fingerprint()
        if self.is_spare and found != self._fingerprint:
            raise _changed_weights()
        self._fingerprint = found
        with _explained():
            self._weights.protect(is_writable=False)

    def unlock_cache(self) -> None:
        """For a spare whose start is over. It does nothing more before it takes over."""
        with _explained():
            self._cache.protect(is_writable=True)

    def describe(self, offload: OffloadPlan) -> Kept | None:
        if not self.is_kept:
            return None
        parked = self._weights.used if self._has_own_memory else 0
        staying = torch.cuda.memory_allocated() if self._device.is_gpu else 0
        return Kept(self._fingerprint, parked, staying <= _MOST_STAYING_BYTES, offload)

    def park(self) -> None:
        """The copy on the host stays afterwards, so only the first sleep takes time."""
        self._finish_work()
        if self._has_own_memory and self._parked is None and self._weights.used:
            memory = mmap.mmap(-1, self._weights.used, mmap.MAP_PRIVATE)
            self._parked = self._registered(memory, is_fresh=True)
            self._copy(self._parked, self._all_weights())
        with _explained():
            self._cache.release()
            if self._has_own_memory:
                self._weights.release()
        if self._device.is_gpu:
            torch.cuda.empty_cache()
        self._is_parked = True

    def resume(self, order: Resume) -> None:
        if self._is_parked:
            self._is_parked = False
            with _explained():
                if self._has_own_memory:
                    self._weights.renew()
                    if self._parked is not None:
                        self._copy(self._all_weights(), self._parked)
                    self._weights.protect(is_writable=False)
                self._cache.renew()
        if not order.is_trusted and self._take_fingerprint() != self._fingerprint:
            raise _changed_weights()

    @property
    def _has_own_memory(self) -> bool:
        return self._device.is_gpu and not self._device.uses_host_memory

    def _tensor(self, region: Region, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if not (size := math.prod(shape) * dtype.itemsize):
            return torch.empty(shape, dtype=dtype, device=self._device.torch_device)
        with _explained():
            return self._bytes_at(region.take(size), size).view(dtype).view(*shape)

    def _bytes_at(self, address: int, size: int) -> Tensor:
        device = self._device.torch_device
        storage = torch._C._construct_storage_from_data_pointer(address, device, size)
        return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)

    def _all_weights(self) -> Tensor:
        return self._bytes_at(self._weights.address, self._weights.used)

    def _take_fingerprint(self) -> str:
        digest = self._sizes.copy()
        for whole in (self._all_weights(), *self._constants):
            for run in whole.split(_RUN_BYTES) if len(whole) else ():
                digest.update(str(run.view(torch.int64).sum().item()).encode())
                self._tick()
        return digest.hexdigest()

    def _copy(self, target: Tensor, source: Tensor) -> None:
        for into, run in zip(target.split(_RUN_BYTES), source.split(_RUN_BYTES), strict=True):
            into.copy_(run)
            self._tick()

    def _finish_work(self) -> None:
        if self._device.is_gpu:
            torch.cuda.synchronize(self._device.torch_device)

    def _registered(self, memory: mmap.mmap, is_fresh: bool) -> Tensor:
        whole = torch.frombuffer(memory, dtype=torch.uint8)
        if self._device.is_gpu:
            with contextlib.suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            for run in whole.split(_RUN_BYTES):  # on all cores, where the driver would use one
                run[:: mmap.PAGESIZE].zero_() if is_fresh else run[:: mmap.PAGESIZE].max()
                self._tick()
            runtime = torch.cuda.cudart()
            if int(runtime.cudaHostRegister(whole.data_ptr(), len(whole), _PORTABLE_AND_MAPPED)):
                raise InspanError(
                    Cause.HOST_OUT_OF_MEMORY,
                    f"The GPU's driver would not pin {len(whole) / 2**30:.2f} GiB of host memory.",
                    "Close other programs that hold memory, or raise `ulimit -l`.",
                )
        return whole


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise torch.OutOfMemoryError(f"The device is out of memory: {error}") from None
    except OSError as error:
        raise keeper_failed(error) from None


def _changed_weights() -> InspanError:
    return InspanError(
        Cause.GPU_MEMORY_FAULT,
        "The weights in the keeper's memory are no longer those that were loaded.",
        "They are loaded again. If it recurs, test the device's memory with `inspan doctor`.",
    )
