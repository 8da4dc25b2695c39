"""Everything between the order to load and the first step."""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace

from inspan.core.channel import Channel
from inspan.core.errors import Cause, InspanError
from inspan.core.fallback import FALLBACK
from inspan.core.heart import Heart
from inspan.core.messages import Capacity, Load, Loaded, Notice, Progress, WorkerInfo
from inspan.core.rendezvous import Rendezvous
from inspan.core.spec import ModelSpec
from inspan.kernels.suite import TRITON
from inspan.kernels.toolchain import compiling_only
from inspan.model.attention import PagedAttention
from inspan.model.decoder import Decoder
from inspan.model.interface import AnyDecoder
from inspan.model.sharding import Shard
from inspan.model.vision import Tower, load_tower
from inspan.model.weights import Weights, WeightSource
from inspan.transport.connect import connect
from inspan.transport.links import Links
from inspan.worker import sizing
from inspan.worker.device import open_device
from inspan.worker.fitting import fit_cache
from inspan.worker.graphs import graph_sizes
from inspan.worker.loading import load_weights
from inspan.worker.peers import Peers
from inspan.worker.runner import Runner
from inspan.worker.warm_up import warm_up_plans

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
    """All ranks go through this together, and agree on whatever shapes their collectives."""

    def __init__(self, load: Load, engine: Channel[Any], heart: Heart) -> None:
        heart.enter("opening its device")
        place = load.placement
        self._load = load
        self._settings = load.settings
        self._spec = load.model.spec
        self._engine = engine
        self._heart = heart
        self._shard = Shard(
            place.tensor_rank,
            place.tensor_size,
            place.stage,
            place.stages,
            load.settings.enable_expert_parallel,
        )
        self._rendezvous = Rendezvous(engine, place.rank, len(place.seats))
        self._peers = Peers(self._rendezvous, heart)
        self._device = open_device(load.settings, self._spec, place, self._notify)
        heart.is_gpu = self._device.is_gpu

    def run(self) -> tuple[Runner, Loaded]:
        settings, device, peers = self._settings, self._device, self._peers
        self._require_one_dtype()
        before = device.memory()
        links = self._connect()
        limits = self._limits(before.total)
        decoder, tower = self._load_model(limits.max_model_len)
        if is_fallback := self._spec.family == FALLBACK:
            windows = (
                mixer.window for mixer in decoder.mixers if isinstance(mixer, PagedAttention)
            )
            limits = replace(limits, window=max(windows))
        runner = Runner(decoder, device, links, limits, tower)
        if device.is_gpu:
            self._warm_up(runner, tower, limits)

        peers.meet("warm")  # ranks that share a device measure it before any takes its cache
        self._heart.enter("sizing")
        memory = sizing.Memory(
            device.is_gpu, before.total, device.memory().free, device.taken(before), device.sharers
        )
        if tower:
            memory = self._keep_room_for_images(tower, limits, memory)
        capacity = fit_cache(self._load, limits, runner.caches, memory, peers, self._notify)
        runner.caches.allocate(capacity)
        is_eager = settings.enforce_eager or is_fallback  # whose code may wait for the device
        if peers.least("graphs", int(device.kernels is TRITON and not is_eager)):
            self._capture(runner, capacity.max_num_seqs)
        return runner, Loaded(capacity, self._describe(runner))

    def _notify(self, text: str) -> None:
        self._engine.send(Notice(text))

    def _require_one_dtype(self) -> None:
        if len(dtypes := set(self._peers.share("dtype", str(self._device.dtype_name)))) > 1:
            raise InspanError(
                Cause.DTYPE_UNSUPPORTED,
                f"The ranks' devices would compute in {' and '.join(sorted(dtypes))}.",
                "Name a type that all of them have, such as --dtype half.",
            )

    def _connect(self) -> Links | None:
        placement = self._load.placement
        if len(placement.seats) == 1:
            return None
        self._heart.enter("connecting")
        links = connect(self._load.route, placement, self._device.place, self._rendezvous)
        self._heart.collectives = links
        self._heart.enter("loading")
        return links

    def _limits(self, total_memory: int) -> Capacity:
        """With pools of one page or cell, which is enough to warm up."""
        settings, spec = self._settings, self._spec
        default = sizing.default_step_tokens(self._device.is_gpu, total_memory)
        step_tokens = settings.max_num_batched_tokens or max(
            self._peers.least("step", default), settings.max_num_seqs
        )
        whole_image = spec.vision.most_tokens if spec.vision and spec.vision.is_two_way else 0
        if step_tokens < whole_image:
            step_tokens = whole_image
            self._notify(
                "This model takes each image in one step. "
                f"Serving with --max-num-batched-tokens {step_tokens}."
            )
        return Capacity(
            max_model_len=settings.max_model_len or spec.max_length,
            max_num_seqs=min(settings.max_num_seqs, step_tokens),  # each needs a token a step
            max_num_batched_tokens=step_tokens,
            page_size=settings.block_size,
            pages=1,
            window=spec.window,
            window_pages=1,
            states=int(spec.has_state),
            whole_image=whole_image,
        )

    def _load_model(self, length: int) -> tuple[AnyDecoder, Tower | None]:
        self._heart.enter("loading")
        spec, device, tick = self._spec, self._device, self._heart.tick
        kernels, dtype = device.kernels, device.activation_dtype

        def build(
            spec: ModelSpec, source: WeightSource, place: torch.device
        ) -> tuple[Decoder, Tower | None]:
            weights = Weights(source, device.dtype, place, self._shard)
            decoder = Decoder(spec, kernels, weights, length, dtype, tick)
            if not (spec.vision and self._shard.is_first):
                return decoder, None
            return decoder, load_tower(spec, weights, dtype, kernels.threads, tick)

        def begin(size: int) -> Callable[[int], None]:
            sizing.require_room_for_weights(size, device.memory().free, device.is_gpu)
            return _Bar(self._engine, "Loading weights", size).advance

        if spec.family == FALLBACK:
            from inspan.worker.fallback.loading import load_fallback  # imports transformers

            return load_fallback(self._load, device, length, begin, tick, self._notify), None
        return load_weights(self._load, device.place, build, begin, self._notify)

    def _keep_room_for_images(
        self, tower: Tower, limits: Capacity, memory: sizing.Memory
    ) -> sizing.Memory:
        """The tower's scratch memory, and the features that a step takes or leaves for the next."""
        assert self._spec.vision
        largest = min(self._spec.vision.most_tokens, limits.max_model_len)
        values = 2 * (largest + limits.max_num_batched_tokens) * self._spec.hidden_size
        features = values * self._device.activation_dtype.itemsize
        size = tower.working_bytes(limits.max_model_len) + features
        return sizing.reserve_for_images(self._settings, size, memory, self._notify)

    def _warm_up(self, runner: Runner, tower: Tower | None, limits: Capacity) -> None:
        self._heart.enter("compiling")
        runner.caches.allocate(limits)
        plans = warm_up_plans(limits)
        if self._device.kernels is TRITON:
            self._engine.send(Progress(_COMPILING, 0, 1))
            with compiling_only(lambda *counts: self._engine.send(Progress(_COMPILING, *counts))):
                for plan in plans:
                    runner.rehearse(plan)
        if tower:
            tower(tower.blank_image())
        self._peers.meet("compiled")  # a collective on the device waits only so long
        self._heart.enter("warming up")
        for plan in plans:
            runner.collect(runner.launch(plan))

    def _capture(self, runner: Runner, slots: int) -> None:
        self._heart.enter("capturing")
        sizes = graph_sizes(slots)
        bar = _Bar(self._engine, "Capturing graphs", len(sizes))
        for size in sizes:
            runner.capture(size)
            bar.advance(1)

    def _describe(self, runner: Runner) -> WorkerInfo:
        return WorkerInfo(
            rank=self._load.placement.rank,
            host=self._load.placement.seat.host,
            pid=os.getpid(),
            device=str(self._device.place),
            device_name=self._device.name,
            dtype=self._device.dtype_name,
            kernels=self._device.kernels.name,
            graphs=len(runner.graphs),
        )
