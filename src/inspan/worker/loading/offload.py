"""Loading a model of which a part stays in host memory. `scheduler/offload.py` says which part."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from inspan.core.errors import Cause, InspanError
from inspan.core.host_memory import host_memory
from inspan.core.model.spec import ExpertsBesideMlpSpec, ExpertsSpec
from inspan.core.protocol.messages import Load
from inspan.core.protocol.offload import Offloaded, OffloadPlan
from inspan.core.protocol.pools import Costs, Memory, StepLimits
from inspan.kernels.moe.experts import Experts
from inspan.kernels.packed.layout import Matrix, Packed
from inspan.kernels.suite import REFERENCE, Kernels
from inspan.model.blocks import CacheFormat
from inspan.model.decoder import Decoder
from inspan.model.offload.buffers import buffer_bytes, laid_in, row_bytes
from inspan.model.offload.dense import StreamedMatrices
from inspan.model.offload.experts import ExpertCaches, LayerCache
from inspan.scheduler import offload as policy
from inspan.scheduler.offload_room import estimate_room, expert_cache_bytes
from inspan.scheduler.sizing import without
from inspan.worker.device import Device
from inspan.worker.kept import KeptMemory
from inspan.worker.step.adapters import adapter_bytes

_TIMED_BYTES, _TIMED_COPIES = 32 << 20, 16


class Survey:
    """The `HostWeights` of a build on the meta device, which notes what could move."""

    def __init__(self) -> None:
        self.tables: dict[str, Matrix] = {}
        self.dense: dict[str, Matrix] = {}
        self.experts: dict[int, list[Matrix]] = defaultdict(list)

    def takes(self, layer: int | None, part: str) -> bool:
        return layer is not None or part.endswith("embedding")

    def hold(
        self, layer: int | None, part: str, matrix: Matrix, fill: Callable[[Matrix], None]
    ) -> Matrix:
        fill(matrix)
        if 0 in matrix.shape:  # a rank that is one too many has no part of it
            return matrix
        if layer is None:
            self.tables[_name(layer, part)] = matrix
        elif len(matrix.shape) == 3:
            self.experts[layer].append(matrix)
        else:
            self.dense[_name(layer, part)] = matrix
        return matrix

    def inventory(self, decoder: Decoder, device: Device, total: int) -> policy.Inventory:
        def is_read_in_place(name: str, table: Matrix) -> bool:
            is_head = decoder.spec.tied_embeddings and name == _name(None, "embedding")
            has_grid = isinstance(table, Packed) and table.packing.grid
            return not (is_head or has_grid or (device.is_gpu and device.kernels is REFERENCE))

        blocks = (layer.feed_forward for layer in decoder.spec.layers)
        routed = (one.experts if isinstance(one, ExpertsBesideMlpSpec) else one for one in blocks)
        return policy.Inventory(
            total,
            {n: buffer_bytes(one) for n, one in self.tables.items() if is_read_in_place(n, one)},
            {layer: (row_bytes(up), row_bytes(down)) for layer, (up, down) in self.experts.items()},
            {name: buffer_bytes(matrix) for name, matrix in self.dense.items()},
            next((len(up) for up, _ in self.experts.values()), 0),
            next((one.active / one.count for one in routed if isinstance(one, ExpertsSpec)), 0.0),
        )


def plan_offload(
    load: Load, device: Device, kept: KeptMemory, survey: Survey, decoder: Decoder, total: int
) -> "tuple[Offload | None, bool]":
    """None if all stays on the device, and then whether a tight start would move some.

    `decoder` is the survey's, and `total` its bytes.
    """
    settings, inventory = load.settings, survey.inventory(decoder, device, total)
    if load.inherited:
        plan = load.inherited.offload
        return Offload(load, device, kept, inventory, plan) if plan else None, False
    dtypes, drafts = (device.cache_dtype, device.activation_dtype), load.model.speculation.drafts
    form = CacheFormat(settings.block_size, *dtypes, device.processors, drafts)
    pools = [block.pool(form) for block in decoder.caching]
    page_bytes = [(pool.keeps, sum(tensor.nbytes for tensor in pool.tensors)) for pool in pools]
    free, whole = device.memory()
    memory = Memory(True, False, whole, free, 0, device.sharers)
    room = estimate_room(settings, load.model, inventory, page_bytes, memory, 0)
    if lora := load.model.lora:
        slots = adapter_bytes(lora, decoder)
        room = room._replace(least=room.least + slots, wanted=room.wanted + slots)
    ample = room.least + room.doubt
    if not settings.cpu_offload_gb and total + ample <= room.card:
        return None, False

    # All ranks measure before any pins, and at a first start so do all replicas.
    machine = load.placement.own.machine
    sharers = sum(rank.machine == machine for rank in load.placement.ranks)
    if not load.is_restart and settings.distributed_executor_backend != "ray":
        sharers *= settings.data_parallel_size
    sizes = inventory.tables | inventory.dense | _expert_buffers(inventory)
    already = sum(size for name, size in sizes.items() if kept.has_host(name, size))
    room = room._replace(host=policy.pinnable_bytes(*host_memory()) // sharers + already)
    plan = policy.choose_offload(inventory, room, settings.cpu_offload_gb)
    if not plan and settings.cpu_offload_gb is None:
        plan = policy.choose_offload(inventory, room._replace(least=ample), None)
        if not load.is_tight:
            return None, bool(plan)
    return Offload(load, device, kept, inventory, plan) if plan else None, False


class Offload:
    """The `HostWeights` of the real build. Layers reach what it holds through its `kernels`."""

    def __init__(
        self,
        load: Load,
        device: Device,
        kept: KeptMemory,
        inventory: policy.Inventory,
        plan: OffloadPlan,
    ) -> None:
        self.plan = plan
        self._settings = load.settings
        self._is_sized = load.settings.cpu_offload_gb is not None or load.inherited is not None
        self._device = device
        self._kept = kept
        self._inventory = inventory
        self._names = {*plan.tables, *plan.streamed}
        self._largest: Tensor | None = None
        self._begun: tuple[Tensor, bool, Matrix] | None = None  # a layer that has only `gate_up`
        self._layers: dict[int, LayerCache] = {}  # by the identity of that
        self.kernels: Kernels = device.kernels
        self.experts: ExpertCaches | None = None
        if plan.layers:
            self.experts = ExpertCaches(
                device.kernels, inventory.stage_bytes(plan), device.torch_device
            )
            self.kernels = dataclasses.replace(self.kernels, mix_experts=self._mix_experts)
        if plan.streamed:
            self._streamed = StreamedMatrices(inventory.buffer_bytes(plan), device.torch_device)
            self.kernels = dataclasses.replace(
                self.kernels,
                product=self._streamed.around(device.kernels.product),
                fused_product=self._streamed.around(device.kernels.fused_product),
            )

    @property
    def host_bytes(self) -> int:
        return self._inventory.host_bytes(self.plan)

    def takes(self, layer: int | None, part: str) -> bool:
        is_paged = layer in self.plan.layers and part.startswith("expert_")
        return is_paged or _name(layer, part) in self._names

    def hold(
        self, layer: int | None, part: str, matrix: Matrix, fill: Callable[[Matrix], None]
    ) -> Matrix:
        """It is made on the card, where conversions are quick, in a buffer that is still idle."""
        size = buffer_bytes(matrix)

        def moved(scratch: Tensor, buffer: Tensor, is_fresh: bool) -> Matrix:
            if is_fresh:
                fill(laid_in(scratch, matrix))
                buffer[:size].copy_(scratch[:size])
            return laid_in(buffer, matrix)

        if layer is None:
            scratch = torch.empty(size, dtype=torch.uint8, device=self._device.torch_device)
            return moved(scratch, *self._pin(_name(layer, part), size))
        if len(matrix.shape) == 2:
            buffer, is_fresh = self._pin(_name(layer, part), size)
            self._streamed.add(own := moved(self._streamed.scratch, buffer, is_fresh), buffer)
            return own
        assert self.experts
        if self._begun is None:
            name = _name(layer, "experts")
            buffer, is_fresh = self._pin(name, _expert_buffers(self._inventory)[name])
            self._begun = buffer, is_fresh, (own := moved(self.experts.stage, buffer, is_fresh))
        else:
            (buffer, is_fresh, gate_up), self._begun = self._begun, None
            own = moved(self.experts.stage, buffer[buffer_bytes(gate_up) :], is_fresh)
            self._layers[id(gate_up)] = self.experts.add(buffer, gate_up, own)
        return own

    def claim_cache(self, limits: StepLimits, costs: Costs) -> Costs:
        """The costs as they will be after `fill_cache`."""
        if self.plan.layers and not self._is_sized:
            size = expert_cache_bytes(self._settings, limits, costs)
            self.plan = policy.with_cache(self._inventory, self.plan, size)
        memory = without(costs.memory, self.plan.slots * self._inventory.slot_bytes(self.plan))
        return replace(costs, memory=memory, offloads_more=self._settings.cpu_offload_gb is None)

    def fill_cache(self) -> None:
        for layer in self._layers.values():
            layer.resize(self.plan.slots)

    def report(self) -> tuple[Offloaded, str]:
        """For `/status`, and in a line. It times the bus."""
        assert self._largest is not None
        source = self._largest[:_TIMED_BYTES]
        target = torch.empty_like(source, device=self._device.torch_device)
        times = []
        for _ in range(3):
            start = time.perf_counter()
            for copy in range(1, _TIMED_COPIES + 1):  # the last waits for all
                target.copy_(source, non_blocking=copy < _TIMED_COPIES)
            times.append(time.perf_counter() - start)
        facts = self._inventory, self.plan, _TIMED_COPIES * len(source) / min(times)
        return policy.summary(*facts), policy.describe(*facts)

    def _pin(self, name: str, size: int) -> tuple[Tensor, bool]:
        """The reserve may be halved, since other programs have gone on since the plan was made."""
        free, total = host_memory()
        reserve = total - policy.pinnable_bytes(total, total)
        if size > free - reserve // 2 and not self._kept.has_host(name, size):
            raise InspanError(
                Cause.HOST_OUT_OF_MEMORY,
                f"The host's free memory fell to {free / 2**30:.2f} GiB while weights were pinned.",
                "Close other programs that hold memory, and start again.",
            )
        buffer, is_fresh = self._kept.host(name, size, is_constant=True)
        if self._largest is None or size > len(self._largest):
            self._largest = buffer
        return buffer, is_fresh

    def _mix_experts(self, x: Tensor, logits: Tensor, experts: Experts, *rest: Any) -> Tensor:
        cache = self._layers.get(id(experts.gate_up))
        return self._device.kernels.mix_experts(x, logits, experts._replace(cache=cache), *rest)


def _name(layer: int | None, part: str) -> str:
    return f"weights/{part}" if layer is None else f"weights/{layer}/{part}"


def _expert_buffers(inventory: policy.Inventory) -> dict[str, int]:
    layers = inventory.experts.items()
    return {_name(layer, "experts"): inventory.held * sum(sizes) for layer, sizes in layers}
