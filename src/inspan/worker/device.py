"""The device that this worker owns, and the choices that follow from it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import psutil
import torch

from inspan.core.errors import Cause, InspanError
from inspan.core.host_memory import host_memory
from inspan.core.model.spec import ModelSpec
from inspan.core.protocol.ranks import Placement
from inspan.core.settings import DTYPE_NAMES, Dtype, KvCacheDtype, Settings
from inspan.diagnosis import targets
from inspan.diagnosis.machine.cards import read_amd_cards
from inspan.diagnosis.machine.host import read_machine
from inspan.diagnosis.startup import require_no_idle_gpu
from inspan.kernels.attention.paged_cache import cache_dtype
from inspan.kernels.choice import choose_kernels, has_fast_bfloat16
from inspan.kernels.suite import Kernels
from inspan.worker.probe.facts import torch_facts

_LEAST_HOST_RESERVE = 2 << 30
_MOST_OUTSIDE_TORCH = 1 << 30  # kernels, and the buffers of libraries
_HOST_RESERVE_SHARE = 1 / 16  # of main memory, that an integrated GPU leaves free


class Bytes(NamedTuple):
    free: int
    total: int


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    name: str
    processors: int
    kernels: Kernels
    dtype_name: Dtype
    sharers: int = 1  # ranks that run on it
    cache_dtype_name: KvCacheDtype = "auto"
    is_integrated: bool = False  # a processor's own GPU, which is slow for its memory
    uses_host_memory: bool = False  # so other programs take from the same bytes

    @property
    def is_gpu(self) -> bool:
        return self.torch_device.type != "cpu"

    @property
    def is_discrete(self) -> bool:
        """Whether a bus lies between it and host memory."""
        return self.is_gpu and not self.is_integrated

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
        if not self.is_gpu:
            return Bytes(*host_memory())
        free, total = torch.cuda.mem_get_info(self.torch_device)
        if not self.uses_host_memory:
            return Bytes(free, total)
        # HIP's figure ignores what the host uses. CUDA's counts the file cache as used.
        host = psutil.virtual_memory()
        spare = host.available - max(_LEAST_HOST_RESERVE, int(host.total * _HOST_RESERVE_SHARE))
        return Bytes(max(0, min(free if torch.version.hip else total, spare)), total)

    def taken(self, before: Bytes, kept: int) -> int:
        """By this process. Where others allocate too, the fall in free memory overstates it."""
        if not self.is_gpu:
            return int(psutil.Process().memory_info().rss)
        own = torch.cuda.memory_reserved(self.torch_device) + kept
        if self.sharers > 1:
            return own
        # Another model's spare may be starting or ending meanwhile.
        return min(max(before.free - self.memory().free, own), own + _MOST_OUTSIDE_TORCH)


def open_device(
    settings: Settings, spec: ModelSpec, placement: Placement, notify: Callable[[str], None]
) -> Device:
    own = placement.own
    neighbours = [other.device for other in placement.ranks if other.machine == own.machine]
    if not torch.cuda.is_available():
        if own.device is None:
            neighbours = [other for other in neighbours if other is None]
        else:
            require_no_idle_gpu(read_machine(), torch_facts(), notify)
        torch_device = torch.device("cpu")
        sharers = max(len(neighbours), len(os.sched_getaffinity(0)) // own.threads)
        dtype_name = DTYPE_NAMES.get(settings.dtype, spec.dtype)
        kernels = choose_kernels(torch_device, notify, sharers, may_round=dtype_name != "float32")
        return Device(torch_device, "CPU", 1, kernels, dtype_name, sharers, settings.kv_cache_dtype)

    assert own.device is not None
    torch_device = torch.device("cuda", own.device)
    torch.cuda.set_device(torch_device)
    torch.cuda.set_stream(torch.cuda.Stream(torch_device))  # the default stream cannot be captured
    card = torch.cuda.get_device_properties(torch_device)
    dtype_name = _gpu_dtype(settings.dtype, spec, card.name, notify)
    kernels = choose_kernels(torch_device, notify)
    sharers = (settings.device_ids or neighbours).count(own.device) or 1
    target = card.gcnArchName.partition(":")[0] if torch.version.hip else ""
    is_integrated = bool(card.is_integrated) or targets.is_integrated(target)
    is_shared = is_integrated and not any(amd.has_carve_out for amd in read_amd_cards())
    name, processors = card.name, card.multi_processor_count
    device = Device(
        torch_device, name, processors, kernels, dtype_name, sharers, settings.kv_cache_dtype
    )
    return replace(device, is_integrated=is_integrated, uses_host_memory=is_shared)


def _gpu_dtype(asked: str, spec: ModelSpec, card: str, notify: Callable[[str], None]) -> Dtype:
    if asked != "auto":
        if asked == "bfloat16" and not has_fast_bfloat16():
            raise InspanError(
                Cause.DTYPE_UNSUPPORTED, f"The {card} has no bfloat16.", "Use --dtype half."
            )
        return DTYPE_NAMES[asked]
    # An encoder's norms keep its values small, so it has more use for float16's three more bits.
    suits_half = spec.dtype == "float16" or (spec.is_encoder and spec.dtype == "float32")
    dtype: Dtype = "bfloat16" if not suits_half and has_fast_bfloat16() else "float16"
    if dtype != spec.dtype:
        notify(f"Running the {spec.dtype} checkpoint in {dtype}; --dtype overrides this.")
    return dtype
