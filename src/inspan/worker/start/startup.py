"""Everything between the order to load and the first step."""

import dataclasses
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import torch
from msgspec.structs import replace

from inspan.core.errors import bad_setting
from inspan.core.host_memory import host_memory
from inspan.core.ipc.channel import Channel
from inspan.core.ipc.heartbeat import Heartbeat
from inspan.core.ipc.rendezvous import Rendezvous
from inspan.core.model.fallback import FALLBACK
from inspan.core.model.spec import ModelSpec
from inspan.core.model.speculation import NO_DRAFTS, Speculation
from inspan.core.protocol.cuts import Cuts, Measure, Measured
from inspan.core.protocol.messages import Load, Loaded, Notice, Opened, Progress, WorkerInfo
from inspan.core.protocol.offload import Offloaded, OffloadPlan
from inspan.core.protocol.pools import Capacity, Costs, Memory, StepLimits
from inspan.core.protocol.step import StepPlan
from inspan.keeper.link import KeeperLink
from inspan.keeper.probe import SharingProbe
from inspan.kernels.suite import TRITON, Kernels
from inspan.kernels.toolchain import compiling_only
from inspan.model.blocks import AnyDecoder
from inspan.model.decoder import Decoder
from inspan.model.drafters.base import Drafter
from inspan.model.encoder import Encoder
from inspan.model.sharding import Shard
from inspan.model.vision import Tower, load_tower
from inspan.model.weights import HostWeights, Weights, WeightSource
from inspan.scheduler.sizing import require_room_for_weights
from inspan.transport.links import Links
from inspan.worker.device import Bytes, open_device
from inspan.worker.kept import KeptMemory, gpu_library
from inspan.worker.loading import CheckedWeights
from inspan.worker.loading.drafters import load_drafter
from inspan.worker.loading.offload import Offload, Survey, plan_offload
from inspan.worker.start.draft_costs import measure_drafts
from inspan.worker.start.measure import device_kind, measure
from inspan.worker.start.warm_up import least_plans, warm_up_plans, with_an_adapter
from inspan.worker.step.adapters import Adapters
from inspan.worker.step.graphs import buckets_for
from inspan.worker.step.pooling import runner_for
from inspan.worker.step.runner import Runner
from inspan.worker.tiers.mover import Mover

_Answer = TypeVar("_Answer", Cuts, StepLimits, Capacity)
_PATIENCE_SECONDS = 86400.0  # the engine's watchdog ends the wait if the slowest rank stalls
_GPU_PROCESS_BYTES = 1 << 30  # a context and graphs, which `taken` leaves out
_COMPILING = "Compiling kernels"


class _Bar:
    """Reports progress, at most ten times a second."""

    def __init__(self, engine: Channel[Any], name: str, total: int) -> None:
        self._engine = engine
        self._name = name
        self._total = total
        self._done = 0
        self._next_report = 0.0
        self.advance(0)

    def advance(self, amount: int) -> None:
        self._done += amount
        if self._done == self._total or time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + 0.1
            self._engine.send(Progress(self._name, self._done, self._total))


class Startup:
    """A rank reports what it finds, and the engine decides all that the ranks must agree on."""

    def __init__(self, load: Load, engine: Channel[Any], heartbeat: Heartbeat) -> None:
        heartbeat.enter("opening its device")
        placement = load.placement
        self._load = load
        self._settings = load.settings
        self._spec = load.model.spec
        self._engine = engine
        self._heartbeat = heartbeat
        self._weight_bytes = 0
        self._rendezvous = Rendezvous(engine, placement.rank, len(placement.ranks))
        is_first = load.keeper and not load.inherited
        probe = SharingProbe(gpu_library(), placement.own.device or 0) if is_first else None
        self._device = open_device(load.settings, self._spec, placement, self._notify)
        heartbeat.is_gpu = self._device.is_gpu
        keeper = KeeperLink(load.keeper) if load.keeper else None
        if problem := probe and probe.problem():
            keeper = None
            self._notify(
                f"Processes cannot share this device's memory: {problem}. Going on without a "
                "keeper or a spare, so a restart loads the weights again."
            )
        self.memory = KeptMemory(self._device, keeper, load.inherited, heartbeat.tick)
        self._checked: CheckedWeights[tuple[Decoder, Tower | None]] | None = None
        self._offload: Offload | None = None
        self._could_offload = False
        self.mover: Mover | None = None

    def run(self) -> tuple[Runner, Loaded]:
        device, before, kept = self._device, self._device.memory(), self.memory
        is_alone = len(self._load.placement.ranks) == 1
        self._shard = self._shard_by(Cuts() if is_alone else self._ask(self._opened(before), Cuts))
        self._check_weights()
        offload = self._offload
        limits = self._ask(self._opened(before), StepLimits)
        links = self._connect()
        decoder, tower = self._load_model(limits.max_model_len)
        speculation, drafter = self._load_drafter(decoder, limits)
        kept.seal()
        adapters = None
        if lora := self._load.model.lora:
            assert isinstance(decoder, Decoder)
            adapters = Adapters(lora, decoder, device, limits.max_num_seqs)
        kind = runner_for(self._spec)
        runner = kind(decoder, device, links, limits, tower, speculation, drafter, adapters)
        if device.is_gpu or (self._settings.cpu_stages and self._settings.gpu_count):
            self._warm_up(runner, tower, limits)

        self._meet("warm")  # ranks that share a device measure it once all have taken their part
        self._heartbeat.enter("sizing")
        is_hosts, free = device.uses_host_memory or not device.is_gpu, device.memory().free
        taken = device.taken(before, kept.weight_bytes)
        memory = Memory(device.is_gpu, is_hosts, before.total, free, taken, device.sharers)
        image_bytes = self._image_bytes(tower, limits) if tower else 0
        costs = Costs(memory, runner.pools.page_bytes, image_bytes)
        if offload:
            costs = offload.claim_cache(limits, costs)
        own = max(costs.memory.taken - kept.weight_bytes, 0)
        spare_bytes = kept.is_kept * (own + device.is_gpu * _GPU_PROCESS_BYTES)
        layout = f"{self._shard} {device.kernels.name} {device.dtype_name} {runner.pools.layout}"
        costs = replace(costs, spare_bytes=spare_bytes, host_free=host_memory()[0], layout=layout)
        capacity = self._ask(costs, Capacity)
        if offload:
            offload.fill_cache()
        runner.pools.allocate(capacity.pools, kept.pages)
        if capacity.tiers:
            self.mover = Mover(self._load, capacity, device, runner.pools, kept, self._engine.send)
        self._compile(runner, least_plans(capacity))  # AMD has other kernels for large tensors
        self._meet("allocated")  # graphs and timings both run collectives
        if capacity.graph_tokens and device.is_gpu:
            self._capture(runner, capacity)
        self._heartbeat.enter("warming up")
        if kept.is_spare:  # the steps would write to pages, and their times are known
            kept.unlock_cache()
            return runner, Loaded(self._describe(runner), NO_DRAFTS)
        times = measure_drafts(runner, device, capacity, speculation, taken, self._heartbeat.tick)
        held = kept.describe(offload.plan if offload else OffloadPlan())
        return runner, Loaded(self._describe(runner), times, held)

    def _notify(self, text: str) -> None:
        self._engine.send(Notice(text))

    def _ask(self, report: Opened | Measured | Costs, kind: type[_Answer]) -> _Answer:
        with self._heartbeat.waiting():
            self._engine.send(report)
            answer = self._engine.take()  # it answers, or ends this rank, once all have reported
        if isinstance(answer, Measure):
            self._heartbeat.enter("compiling")
            found = measure(self._load, self._device, answer.limits, self._heartbeat.tick)
            return self._ask(found, kind)
        assert isinstance(answer, kind)
        return answer

    def _meet(self, topic: str) -> None:
        with self._heartbeat.waiting():
            self._rendezvous.share(topic, b"", _PATIENCE_SECONDS)

    def _opened(self, memory: Bytes) -> Opened:
        device = self._device
        # The code of transformers may wait for the device, which a capture forbids.
        can_capture = device.kernels is TRITON and self._spec.family != FALLBACK
        can_capture &= not self._spec.is_encoder
        plan = self._offload.plan if self._offload else OffloadPlan()
        return Opened(
            device.dtype_name,
            "integrated" if device.is_integrated else "discrete" if device.is_gpu else "cpu",
            memory.total,
            can_capture and not plan.streamed,  # whose copies outlast a step's launches
            bool(plan.layers),
            device_kind(device),
            memory.free,
            device.sharers,
            self._could_offload,
        )

    def _shard_by(self, cuts: Cuts) -> Shard:
        placement = self._load.placement
        return Shard(
            placement.tensor_rank,
            placement.tensor_size,
            placement.stage,
            placement.stages,
            self._settings.enable_expert_parallel,
            cuts.shares and cuts.shares_of(placement.stage, placement.tensor_size),
            cuts.layers,
            whole_embedding=self._sums_over_network,
        )

    @property
    def _sums_over_network(self) -> bool:
        """On CPUs, where memory is cheaper than messages. A stage's ranks all find the same."""
        return not self._device.is_gpu and self._load.placement.stage_spans_machines

    def _check_weights(self) -> None:
        """And choose those that stay in host memory, on which the size of a step depends."""
        self._heartbeat.enter("loading")
        load, device, is_asked = self._load, self._device, self._settings.cpu_offload_gb
        if is_asked and not device.is_discrete and not self._settings.cpu_stages:
            self._notify("--cpu-offload-gb is not needed. This device computes in host memory.")
        can_offload = self._spec.family != FALLBACK and not self._spec.is_encoder
        if is_asked and device.is_discrete and not can_offload:
            seen = "--cpu-offload-gb needs a decoder of a built-in family, which this model is not."
            raise bad_setting(seen, "Leave it out.")
        if self._spec.family == FALLBACK:
            return
        survey = Survey() if device.is_discrete and can_offload else None
        length = self._settings.max_model_len or self._spec.default_length
        build = partial(self._build, length, device.kernels, survey)
        self._checked = checked = CheckedWeights(load, build, self._notify)
        if survey:
            decoder = checked.on_meta[0]
            self._offload, self._could_offload = plan_offload(
                load, device, self.memory, survey, decoder, checked.size
            )

    def _connect(self) -> Links | None:
        placement = self._load.placement
        if len(placement.ranks) == 1:
            return None
        self._heartbeat.enter("connecting")
        links = Links(self._load.route, placement, self._device.torch_device, self._rendezvous)
        links.narrows = self._sums_over_network and self._device.dtype_name == "bfloat16"
        self._heartbeat.collectives = links
        self._heartbeat.enter("loading")
        return links

    def _load_model(self, length: int) -> tuple[AnyDecoder, Tower | None]:
        self._heartbeat.enter("loading")
        device, offload, tick = self._device, self._offload, self._heartbeat.tick
        on_host = offload.host_bytes if offload else 0
        begin = partial(self._begin_loading, "Loading weights", on_host=on_host)
        if self._checked is None:
            from inspan.worker.fallback.loading import load_fallback  # imports transformers

            return load_fallback(self._load, device, length, begin, tick, self._notify), None
        build = partial(self._build, length, (offload or device).kernels, offload)
        return self._checked.load(device.torch_device, build, begin)

    def _build(
        self,
        length: int,
        kernels: Kernels,
        host: HostWeights | None,
        spec: ModelSpec,
        source: WeightSource,
        torch_device: torch.device,
    ) -> tuple[Decoder, Tower | None]:
        device, dtype, tick = self._device, self._device.activation_dtype, self._heartbeat.tick
        weights = Weights(source, device.dtype, torch_device, self._shard, memory=self.memory)
        if spec.is_encoder:  # its runner asks nothing of it that only a decoder has
            return cast(Decoder, Encoder(spec, kernels, weights, length, dtype, tick)), None
        decoder = Decoder(
            spec, kernels, dataclasses.replace(weights, host=host), length, dtype, tick
        )
        if not (spec.vision and self._shard.is_first):
            return decoder, None
        return decoder, load_tower(spec, weights, dtype, kernels.threads, tick)

    def _load_drafter(
        self, decoder: AnyDecoder, limits: StepLimits
    ) -> tuple[Speculation, Drafter | None]:
        asked, drafter = self._load.model.speculation, None
        if asked.drafter and limits.drafts and isinstance(decoder, Decoder):
            begin = partial(self._begin_loading, "Loading the drafter")
            length = limits.max_model_len
            drafter = load_drafter(
                self._load, self._device, decoder, length, begin, self._notify, self.memory
            )
        return replace(
            asked, drafts=limits.drafts, drafter=asked.drafter if drafter else None
        ), drafter

    def _begin_loading(self, name: str, size: int, on_host: int = 0) -> Callable[[int], None]:
        device = self._device
        self._weight_bytes += size
        if not self.memory.is_spare:
            require_room_for_weights(size - on_host, device.memory().free, device.is_gpu)
        return _Bar(self._engine, name, size).advance

    def _image_bytes(self, tower: Tower, limits: StepLimits) -> int:
        """The tower's scratch memory, and the features that a step takes or leaves for the next."""
        assert self._spec.vision
        largest = min(self._spec.vision.most_tokens, limits.max_model_len)
        values = 2 * (largest + limits.max_num_batched_tokens) * self._spec.hidden_size
        values *= self._spec.vision.features_per_token
        features = values * self._device.activation_dtype.itemsize
        return tower.working_bytes(limits.max_model_len) + features

    def _compile(self, runner: Runner, plans: list[StepPlan]) -> None:
        if self._device.kernels is TRITON:
            self._heartbeat.enter("compiling")
            self._engine.send(Progress(_COMPILING, 0, 1))
            with compiling_only(lambda *counts: self._engine.send(Progress(_COMPILING, *counts))):
                for plan in plans:
                    runner.rehearse(plan)
                if self.mover:
                    self.mover.bus.rehearse()

    def _warm_up(self, runner: Runner, tower: Tower | None, limits: StepLimits) -> None:
        """A CPU stage has nothing to learn from these steps, and would take minutes over them."""
        self._heartbeat.enter("compiling")
        is_gpu = self._device.is_gpu
        runner.pools.allocate()
        plans = warm_up_plans(limits)
        if self._load.model.lora:
            plans += with_an_adapter(plans)
        self._compile(runner, plans)
        if tower and is_gpu:
            tower(tower.blank_image())
        self._meet("compiled")  # a collective on the device waits only so long
        self._heartbeat.enter("warming up")
        for plan in plans:
            if is_gpu:
                runner.collect(runner.launch(plan))
            else:
                runner.pass_on(plan)

    def _capture(self, runner: Runner, limits: StepLimits) -> None:
        self._heartbeat.enter("capturing")
        buckets = buckets_for(limits)
        bar = _Bar(self._engine, "Capturing graphs", len(buckets))
        for bucket in buckets:
            runner.capture(bucket)
            bar.advance(1)

    def _describe(self, runner: Runner) -> WorkerInfo:
        return WorkerInfo(
            rank=self._load.placement.rank,
            host=self._load.placement.own.host,
            pid=os.getpid(),
            device=str(self._device.torch_device),
            device_name=self._device.name,
            dtype=self._device.dtype_name,
            kernels=self._device.kernels.name,
            graphs=len(runner.graphs),
            offloaded=self._report_offload(runner),
            weight_bytes=self._weight_bytes,
        )

    def _report_offload(self, runner: Runner) -> Offloaded | None:
        if not self._offload:
            return None
        facts, line = self._offload.report()
        if experts := self._offload.experts:
            experts.take_lookups()  # those of the start
            runner.take_expert_lookups = experts.take_lookups
        placement = self._load.placement
        if not self.memory.is_spare:
            self._notify(f"Rank {placement.rank}: {line}" if len(placement.ranks) > 1 else line)
        return facts
