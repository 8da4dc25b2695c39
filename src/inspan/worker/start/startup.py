"""Everything between the order to load and the first step."""

import os
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from inspan.core.host_memory import host_memory
from inspan.core.ipc.channel import Channel
from inspan.core.ipc.heartbeat import Heartbeat
from inspan.core.ipc.rendezvous import Rendezvous
from inspan.core.model.fallback import FALLBACK
from inspan.core.model.speculation import NO_DRAFTS
from inspan.core.protocol.cuts import Cuts, Measure, Measured
from inspan.core.protocol.messages import Load, Loaded, Notice, Opened, Progress, WorkerInfo
from inspan.core.protocol.offload import OffloadPlan
from inspan.core.protocol.pools import Capacity, Costs, Memory, StepLimits
from inspan.core.protocol.step import StepPlan
from inspan.keeper.link import KeeperLink
from inspan.keeper.probe import SharingProbe
from inspan.kernels.suite import TRITON
from inspan.kernels.toolchain import compiling_only
from inspan.model.decoder import Decoder
from inspan.model.sharding import Shard
from inspan.model.vision import Tower
from inspan.transport.links import Links
from inspan.worker.device import Bytes, open_device
from inspan.worker.kept import KeptMemory, gpu_library
from inspan.worker.start.draft_costs import measure_drafts
from inspan.worker.start.measure import device_kind, measure
from inspan.worker.start.model_loader import Bar, ModelLoader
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
        self.mover: Mover | None = None

    def run(self) -> tuple[Runner, Loaded]:
        device, before, kept = self._device, self._device.memory(), self.memory
        is_alone = len(self._load.placement.ranks) == 1
        shard = self._shard_by(Cuts() if is_alone else self._ask(self._opened(before), Cuts))
        loader = ModelLoader(self._load, device, kept, shard, self._engine, self._heartbeat)
        loader.check()
        offload = loader.offload
        limits = self._ask(self._opened(before, loader), StepLimits)
        links = self._connect()
        decoder, tower = loader.load_model(limits.max_model_len)
        speculation, drafter = loader.load_drafter(decoder, limits, partial(self._meet, "drafter"))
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
        layout = f"{shard} {device.kernels.name} {device.dtype_name} {runner.pools.layout}"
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
            return runner, Loaded(self._describe(runner, loader), NO_DRAFTS)
        times = measure_drafts(runner, device, capacity, speculation, taken, self._heartbeat.tick)
        held = kept.describe(offload.plan if offload else OffloadPlan())
        return runner, Loaded(self._describe(runner, loader), times, held)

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

    def _meet(self, topic: str, word: str = "") -> list[str]:
        """Every rank's word."""
        with self._heartbeat.waiting():
            words = self._rendezvous.share(topic, os.fsencode(word), _PATIENCE_SECONDS)
        return [os.fsdecode(one) for one in words]

    def _opened(self, memory: Bytes, loader: ModelLoader | None = None) -> Opened:
        device = self._device
        # The code of transformers may wait for the device, which a capture forbids.
        can_capture = device.kernels is TRITON and self._spec.family != FALLBACK
        can_capture &= not self._spec.is_encoder
        plan = loader.offload.plan if loader and loader.offload else OffloadPlan()
        return Opened(
            device.dtype_name,
            "integrated" if device.is_integrated else "discrete" if device.is_gpu else "cpu",
            memory.total,
            can_capture and not plan.streamed,  # whose copies outlast a step's launches
            bool(plan.layers),
            device_kind(device),
            memory.free,
            device.sharers,
            bool(loader and loader.could_offload),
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

    def _connect(self) -> Links | None:
        placement = self._load.placement
        if len(placement.ranks) == 1:
            return None
        self._heartbeat.enter("connecting")
        routes, device = self._load.routes, self._device.torch_device
        links = Links(routes, placement, device, self._rendezvous, self._heartbeat.joining)
        links.narrows = self._sums_over_network and self._device.dtype_name == "bfloat16"
        self._heartbeat.collectives = links
        self._heartbeat.enter("loading")
        return links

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
        bar = Bar(self._engine, "Capturing graphs", len(buckets))
        for bucket in buckets:
            runner.capture(bucket)
            bar.advance(1)

    def _describe(self, runner: Runner, loader: ModelLoader) -> WorkerInfo:
        return WorkerInfo(
            rank=self._load.placement.rank,
            host=self._load.placement.own.host,
            pid=os.getpid(),
            device=str(self._device.torch_device),
            device_name=self._device.name,
            dtype=self._device.dtype_name,
            kernels=self._device.kernels.name,
            graphs=len(runner.graphs),
            offloaded=loader.report_offload(runner),
            weight_bytes=loader.weight_bytes,
        )
