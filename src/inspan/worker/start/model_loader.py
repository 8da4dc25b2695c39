"""Building a rank's part of the model and of the drafter, with their weights."""

import dataclasses
import time
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from msgspec.structs import replace

from inspan.core.errors import bad_setting
from inspan.core.ipc.channel import Channel
from inspan.core.ipc.heartbeat import Heartbeat
from inspan.core.model.fallback import FALLBACK
from inspan.core.model.spec import ModelSpec
from inspan.core.model.speculation import Speculation
from inspan.core.protocol.messages import Load, Notice, Progress
from inspan.core.protocol.offload import Offloaded
from inspan.core.protocol.pools import StepLimits
from inspan.kernels.suite import Kernels
from inspan.model.blocks import AnyDecoder
from inspan.model.decoder import Decoder
from inspan.model.drafters.base import Drafter
from inspan.model.encoder import Encoder
from inspan.model.sharding import Shard
from inspan.model.vision import Tower, load_tower
from inspan.model.weights import HostWeights, Weights, WeightSource
from inspan.scheduler.sizing import require_room_for_weights
from inspan.worker.device import Device
from inspan.worker.kept import KeptMemory
from inspan.worker.loading import CheckedWeights
from inspan.worker.loading.drafters import load_drafter
from inspan.worker.loading.offload import Offload, Survey, plan_offload
from inspan.worker.step.runner import Runner


class Bar:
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


class ModelLoader:
    def __init__(
        self,
        load: Load,
        device: Device,
        memory: KeptMemory,
        shard: Shard,
        engine: Channel[Any],
        heartbeat: Heartbeat,
    ) -> None:
        self.offload: Offload | None = None
        self.could_offload = False
        self.weight_bytes = 0
        self._load = load
        self._settings = load.settings
        self._spec = load.model.spec
        self._device = device
        self._memory = memory
        self._shard = shard
        self._engine = engine
        self._heartbeat = heartbeat
        self._checked: CheckedWeights[tuple[Decoder, Tower | None]] | None = None

    def check(self) -> None:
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
            self.offload, self.could_offload = plan_offload(
                load, device, self._memory, survey, decoder, checked.size
            )

    def load_model(self, length: int) -> tuple[AnyDecoder, Tower | None]:
        self._heartbeat.enter("loading")
        device, offload, tick = self._device, self.offload, self._heartbeat.tick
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
        weights = Weights(source, device.dtype, torch_device, self._shard, memory=self._memory)
        if spec.is_encoder:  # its runner asks nothing of it that only a decoder has
            return cast(Decoder, Encoder(spec, kernels, weights, length, dtype, tick)), None
        decoder = Decoder(
            spec, kernels, dataclasses.replace(weights, host=host), length, dtype, tick
        )
        if not (spec.vision and self._shard.is_first):
            return decoder, None
        return decoder, load_tower(spec, weights, dtype, kernels.threads, tick)

    def load_drafter(
        self, decoder: AnyDecoder, limits: StepLimits, share: Callable[[str], list[str]]
    ) -> tuple[Speculation, Drafter | None]:
        asked, drafter = self._load.model.speculation, None
        if asked.drafter and limits.drafts and isinstance(decoder, Decoder):
            begin = partial(self._begin_loading, "Loading the drafter")
            length = limits.max_model_len
            drafter = load_drafter(
                self._load, self._device, decoder, length, begin, self._notify, self._memory, share
            )
        return replace(
            asked, drafts=limits.drafts, drafter=asked.drafter if drafter else None
        ), drafter

    def _begin_loading(self, name: str, size: int, on_host: int = 0) -> Callable[[int], None]:
        device = self._device
        self.weight_bytes += size
        if not self._memory.is_spare:
            require_room_for_weights(size - on_host, device.memory().free, device.is_gpu)
        return Bar(self._engine, name, size).advance

    def report_offload(self, runner: Runner) -> Offloaded | None:
        if not self.offload:
            return None
        facts, line = self.offload.report()
        if experts := self.offload.experts:
            experts.take_lookups()  # those of the start
            runner.take_expert_lookups = experts.take_lookups
        placement = self._load.placement
        if not self._memory.is_spare:
            self._notify(f"Rank {placement.rank}: {line}" if len(placement.ranks) > 1 else line)
        return facts

    def _notify(self, text: str) -> None:
        self._engine.send(Notice(text))
