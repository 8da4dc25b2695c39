"""This rank's share of the LoRA adapters in the slots, and which of them each sequence uses."""

import mmap

import numpy as np
import torch
from torch import Tensor

from inspan.core.errors import Cause, InspanError
from inspan.core.model.lora import Factors, LoraSpec, read_factors
from inspan.core.protocol.step import NO_ADAPTER, AdapterLoad, StepPlan
from inspan.kernels.linear.low_rank import LowRank, held_rank, sort_into_tiles
from inspan.model.decoder import Decoder
from inspan.model.projection import Projection
from inspan.worker.device import Device
from inspan.worker.step.rows import Ints

_ALIGN = 64  # values


class Adapters:
    """A slot is one run of memory, at an address that lasts."""

    def __init__(self, spec: LoraSpec, decoder: Decoder, device: Device, sequences: int) -> None:
        self._rank = held_rank(spec.rank)
        self._projections, self._sizes = _lay_out(spec, decoder)
        size = adapter_bytes(spec, decoder)
        if size > (free := device.memory().free):
            raise InspanError(
                Cause.GPU_OUT_OF_MEMORY if device.is_gpu else Cause.HOST_OUT_OF_MEMORY,
                f"Adapter slots need {size / 2**30:.1f} GiB, and {free / 2**30:.1f} are free.",
                "Lower --max-loras or --max-lora-rank.",
            )
        self._memory = torch.zeros(
            spec.slots, sum(self._sizes), dtype=device.activation_dtype, device=device.torch_device
        )
        self._ranks = np.zeros(spec.slots, np.int32)
        self._in_use = np.full(sequences + 1, NO_ADAPTER, np.int32)  # the last is for padding
        for projection, factors in zip(self._projections, self._views(self._memory), strict=True):
            if projection.inputs.size and any(projection.sizes):
                projection.low_rank = factors

    def record(self, plan: StepPlan) -> None:
        for load in plan.adapters:
            self._load(load)
        for admission in plan.admissions:
            self._in_use[admission.slot] = admission.adapter

    def are_used(self, slots: Ints) -> bool:
        return bool(self._in_use[slots].max() != NO_ADAPTER)

    def tiles(self, slots: Ints) -> Ints:
        """For tokens of these sequences."""
        return sort_into_tiles(self._in_use[slots], self._ranks)

    def _load(self, load: AdapterLoad) -> None:
        """The copies are queued behind the steps that may still use the slot's last adapter."""
        stored = read_factors(_content(load))
        by_part: dict[object, Factors] = {
            (one.layer, part): one for one in stored for part in one.parts
        }
        slot = self._memory[load.slot : load.slot + 1].zero_()
        for projection, (a, b, sizes) in zip(self._projections, self._views(slot), strict=True):
            inputs, parts = projection.inputs, projection.parts.items()
            for (part, rows), own_a, own_b in zip(parts, a[0], b[0].split(sizes), strict=True):
                if found := by_part.get((projection.layer, part)):
                    whole_a, whole_b = _matrices(found, slot.device)
                    own_a[: found.rank] = whole_a[:, inputs.start : inputs.stop]
                    own_b[:, : found.rank] = whole_b[rows.start : rows.stop].float() * found.scale
        self._ranks[load.slot] = max((one.rank for one in stored), default=0)

    def _views(self, memory: Tensor) -> list[LowRank]:
        runs, views = iter(memory.split(self._sizes, 1)), []
        for one in self._projections:
            parts, inputs, outputs = len(one.parts), one.inputs.size, sum(one.sizes)
            a = next(runs)[:, : parts * self._rank * inputs]
            b = next(runs)[:, : outputs * self._rank]
            a = torch.unflatten(a, 1, (parts, self._rank, inputs))
            views.append(LowRank(a, torch.unflatten(b, 1, (outputs, self._rank)), one.sizes))
        return views


def adapter_bytes(spec: LoraSpec, decoder: Decoder) -> int:
    """Of all the slots."""
    return spec.slots * sum(_lay_out(spec, decoder)[1]) * decoder.activation_dtype.itemsize


def _lay_out(spec: LoraSpec, decoder: Decoder) -> tuple[list[Projection], list[int]]:
    """The products that a slot has room for, and the values of each one's A and B."""
    layers = decoder.shard.layers(len(spec.parts))
    wanted = {(layer, part) for layer in layers for part in spec.parts[layer]}
    projections = [one for one in decoder.projections if wanted & one.keys]
    lost = wanted.difference(*(one.keys for one in projections))
    assert not lost, f"no block would apply {lost}"
    return projections, [
        -(-held_rank(spec.rank) * size // _ALIGN) * _ALIGN
        for one in projections
        for size in (len(one.parts) * one.inputs.size, sum(one.sizes))
    ]


def _content(load: AdapterLoad) -> memoryview:
    """Writable, since PyTorch warns of any buffer that is not."""
    if load.content:
        return memoryview(bytearray(load.content))
    with open(load.path, "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def _matrices(factors: Factors, device: torch.device) -> tuple[Tensor, Tensor]:
    """They travel as bytes, since they may lie at any address, and the device converts them."""
    dtype = getattr(torch, factors.dtype)
    a, b = (
        torch.frombuffer(values, dtype=torch.uint8).to(device, copy=True).view(dtype)
        for values in (factors.a, factors.b)
    )
    return a.view(factors.rank, -1), b.view(-1, factors.rank)
