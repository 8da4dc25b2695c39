"""Everything between the order to load and the first step."""

import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

import torch

from inspan.core.messages import Capacity, Load, Notice, Progress, Ready, WorkerInfo
from inspan.families import FAMILIES
from inspan.kernels.suite import TRITON
from inspan.kernels.toolchain import compiling_only
from inspan.model.decoder import Decoder
from inspan.model.weights import Weights, WeightSource
from inspan.worker import sizing
from inspan.worker.device import Device, open_device
from inspan.worker.graphs import graph_sizes
from inspan.worker.loading import CheckpointWeights, RandomWeights, WeightCounter
from inspan.worker.runner import Runner
from inspan.worker.warm_up import warm_up_plans

Tell = Callable[[Progress | Notice], None]
_COMPILING = "Compiling kernels"


class _Phase:
    """Reports a phase's progress, at most ten times a second."""

    def __init__(self, tell: Tell, name: str, total: int) -> None:
        self._tell = tell
        self._name = name
        self._total = total
        self._done = 0
        self._next_report = 0.0
        self.advance(0)

    def advance(self, amount: int) -> None:
        self._done += amount
        if self._done == self._total or time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + 0.1
            self._tell(Progress(self._name, self._done, self._total))


def start(load: Load, tell: Tell) -> tuple[Runner, Ready]:
    def notify(text: str) -> None:
        tell(Notice(text))

    settings, spec = load.settings, load.spec
    device = open_device(settings.dtype, spec, notify)
    free_before, total = device.memory()
    length = settings.max_model_len or spec.max_length
    step_tokens = settings.max_num_batched_tokens
    step_tokens = step_tokens or max(
        sizing.default_step_tokens(device.is_gpu, total), settings.max_num_seqs
    )
    slots = min(settings.max_num_seqs, step_tokens)  # every running sequence needs a token a step

    decoder = _load_decoder(load, device, length, tell)
    runner = Runner(spec, decoder, device, slots, length, settings.block_size)
    if device.is_gpu:
        runner.allocate_cache(pages=1)
        plans = warm_up_plans(step_tokens, slots, length)
        if device.kernels is TRITON:
            tell(Progress(_COMPILING, 0, 1))
            with compiling_only(lambda done, total: tell(Progress(_COMPILING, done, total))):
                for plan in plans:
                    runner.rehearse(plan)
        for plan in plans:
            runner.launch(plan).result()

    memory = sizing.Memory(device.is_gpu, total, free_before, free_after=device.memory()[0])
    token_bytes = spec.cached_values_per_token * device.dtype.itemsize
    pages, length = sizing.fit_cache(settings, length, token_bytes, memory, notify)
    runner.allocate_cache(pages)

    if device.kernels is TRITON and not settings.enforce_eager:
        sizes = graph_sizes(slots)
        phase = _Phase(tell, "Capturing graphs", len(sizes))
        for size in sizes:
            runner.capture(size)
            phase.advance(1)

    capacity = Capacity(length, slots, step_tokens, settings.block_size, pages)
    info = WorkerInfo(
        rank=0,
        host=socket.gethostname(),
        pid=os.getpid(),
        device=str(device.place),
        device_name=device.name,
        dtype=device.dtype_name,
        kernels=device.kernels.name,
        graphs=len(runner.graphs),
    )
    return runner, Ready(capacity, [info])


def _load_decoder(load: Load, device: Device, length: int, tell: Tell) -> Decoder:
    def build(source: WeightSource, place: torch.device) -> Decoder:
        weights = Weights(source, device.dtype, place)
        return Decoder(load.spec, device.kernels, weights, length, device.activation_dtype)

    counter = WeightCounter()
    build(counter, torch.device("meta"))
    sizing.require_room_for_weights(counter.bytes, device.memory()[0], device.is_gpu)
    phase = _Phase(tell, "Loading weights", counter.bytes)
    if load.settings.load_format == "dummy":
        random = RandomWeights(load.settings.seed or 0, device.place, phase.advance)
        return build(random, device.place)

    names = FAMILIES[load.spec.family].weight_names
    checkpoint = CheckpointWeights(Path(load.folder), names, phase.advance)
    decoder = build(checkpoint, device.place)
    if unused := checkpoint.unused:
        tell(Notice(f"The config leaves {len(unused)} stored tensors unused, such as {unused[0]}."))
    return decoder
