"""The device that this worker owns, and the choices that follow from it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from inspan.core.errors import Cause, InspanError
from inspan.core.seats import Placement
from inspan.core.settings import DTYPE_NAMES, Dtype, KvCacheDtype, Settings
from inspan.core.spec import ModelSpec
from inspan.diagnosis.machine.host import read_machine
from inspan.diagnosis.startup import require_no_idle_gpu
from inspan.kernels.choice import choose_kernels, has_fast_bfloat16
from inspan.kernels.paged_cache import cache_dtype
from inspan.kernels.suite import Kernels
from inspan.worker.torch_facts import torch_facts

_CGROUP = Path("/sys/fs/cgroup")


class Bytes(NamedTuple):
    free: int
    total: int


@dataclass(frozen=True)
class Device:
    place: torch.device
    name: str
    processors: int
    kernels: Kernels
    dtype_name: Dtype
    sharers: int = 1  # ranks that run on it
    cache_dtype_name: KvCacheDtype = "auto"

    @property
    def is_gpu(self) -> bool:
        return self.place.type != "cpu"

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights."""
        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype

    @property
    def cache_dtype(self) -> torch.dtype:
        return cache_dtype(self.cache_dtype_name, self.dtype)

    @property
    def activation_dtype(self) -> torch.dtype:
        return self.dtype if self.is_gpu else torch.float32

    def memory(self) -> Bytes:
        return Bytes(*(torch.cuda.mem_get_info(self.place) if self.is_gpu else _host_memory()))

    def taken(self, before: Bytes) -> int:
        """By this process. Where others allocate too, the fall in free memory overstates it."""
        if not self.is_gpu:
            return int(psutil.Process().memory_info().rss)
        if self.sharers > 1:
            return torch.cuda.memory_reserved(self.place)
        return before.free - self.memory().free


def open_device(
    settings: Settings, spec: ModelSpec, placement: Placement, notify: Callable[[str], None]
) -> Device:
    seat = placement.seat
    neighbours = [other.device for other in placement.seats if other.machine == seat.machine]
    if not torch.cuda.is_available():
        require_no_idle_gpu(read_machine(), torch_facts(), notify)
        place = torch.device("cpu")
        sharers = max(len(neighbours), len(os.sched_getaffinity(0)) // seat.threads)
        dtype_name = DTYPE_NAMES.get(settings.dtype, spec.dtype)
        kernels = choose_kernels(place, notify, sharers, may_round=dtype_name != "float32")
        return Device(place, "CPU", 1, kernels, dtype_name, sharers, settings.kv_cache_dtype)

    place = torch.device("cuda", seat.device)
    torch.cuda.set_device(place)
    torch.cuda.set_stream(torch.cuda.Stream(place))  # the default stream cannot be captured
    card = torch.cuda.get_device_properties(place)
    dtype_name = _gpu_dtype(settings.dtype, spec, card.name, notify)
    kernels = choose_kernels(place, notify)
    sharers = (settings.device_ids or neighbours).count(seat.device) or 1
    name, processors = card.name, card.multi_processor_count
    return Device(place, name, processors, kernels, dtype_name, sharers, settings.kv_cache_dtype)


def _gpu_dtype(asked: str, spec: ModelSpec, card: str, notify: Callable[[str], None]) -> Dtype:
    if asked != "auto":
        if asked == "bfloat16" and not has_fast_bfloat16():
            raise InspanError(
                Cause.DTYPE_UNSUPPORTED, f"The {card} has no bfloat16.", "Use --dtype half."
            )
        return DTYPE_NAMES[asked]
    dtype: Dtype = "bfloat16" if spec.dtype != "float16" and has_fast_bfloat16() else "float16"
    if dtype != spec.dtype:
        notify(f"Running the {spec.dtype} checkpoint in {dtype}; --dtype overrides this.")
    return dtype


def _host_memory() -> tuple[int, int]:
    """The machine's memory, or a container's share of it."""
    host = psutil.virtual_memory()
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # no cgroup, or a limit of "max"
        return host.available, host.total
    return min(host.available, limit - int(usage["anon"])), min(host.total, limit)
