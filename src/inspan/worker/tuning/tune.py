"""The process behind `inspan bench --tune`: a few layers with random weights, and typical steps."""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import asdict, replace
from torch import Tensor

from inspan.core.errors import Cause, InspanError, bad_setting
from inspan.core.ipc.channel import Channel
from inspan.core.ipc.process import run_child
from inspan.core.protocol.messages import Load, Notice, Progress
from inspan.core.protocol.pools import Capacity, Full, Pool, StepLimits
from inspan.core.protocol.request import Request, Sampling
from inspan.core.protocol.step import StepPlan
from inspan.core.version import __version__
from inspan.diagnosis.startup import diagnosed
from inspan.kernels import tiles
from inspan.kernels.choice import tiles_file
from inspan.kernels.step import Step
from inspan.kernels.suite import TRITON
from inspan.model.decoder import Decoder
from inspan.model.weights import Weights
from inspan.scheduler.scheduler import Scheduler
from inspan.worker.device import Device, open_device
from inspan.worker.loading.dummy import RandomWeights
from inspan.worker.probe.facts import device_facts
from inspan.worker.step.runner import Runner
from inspan.worker.tuning.bandwidth import ReadWeights, describe_share, measure_bandwidth
from inspan.worker.tuning.tile_search import time_step, tune

_LAYERS = 6  # enough that their weights do not stay in a card's cache
_CONTEXT, _LONG_PROMPT = 512, 4096
# A tile that several steps use is settled by the first, and attention matters most to a crowd.
_DECODING_ROWS = (64, 1, 8, 16, 32, 128)


@torch.inference_mode()
def _tune_all(parent: Channel[Any], load: Load) -> None:
    spec = replace(load.model.spec, layers=load.model.spec.layers[:_LAYERS])
    device = open_device(
        load.settings, spec, load.placement, lambda text: parent.send(Notice(text))
    )
    if device.kernels is not TRITON:
        raise InspanError(
            Cause.NOT_ENOUGH_GPUS,
            "Only Triton's kernels have tiles, and there is no GPU here that runs them.",
            "Run this on the machine that serves. `inspan doctor` says why a GPU is not used.",
        )
    weights = Weights(
        RandomWeights(Path(load.model.folder), spec, 0), device.dtype, device.torch_device
    )
    prompt_length = min(_LONG_PROMPT, spec.max_length - 2)
    read = ReadWeights(TRITON)
    decoder = Decoder(spec, read.kernels, weights, prompt_length + 2, device.dtype)
    slots, page_size = max(_DECODING_ROWS), load.settings.block_size
    pages = slots * (_CONTEXT // page_size + 1)
    limits = StepLimits(prompt_length + 2, slots, _LONG_PROMPT, page_size)
    runner = Runner(decoder, device, None, limits)
    kept = dict.fromkeys([Full(), *dict(runner.pools.page_bytes)])
    pools = tuple(Pool(keeps, slots if keeps.in_place else pages) for keeps in kept)
    capacity = Capacity(**asdict(limits), pools=pools)
    runner.pools.allocate(pools)

    cases = {f"Decoding {rows}": (rows, min(_CONTEXT, prompt_length)) for rows in _DECODING_ROWS}
    cases[f"Prefilling {prompt_length}"] = (1, prompt_length)
    settled: set[str] = set()
    for done, (name, (rows, length)) in enumerate(cases.items()):
        plan = _plan(runner, capacity, rows, length, decodes=name.startswith("Decoding"))
        step = partial(_from_the_same_state, runner, decoder, runner.lay_out(plan))
        before = time_step(step).milliseconds
        tune(step, settled, partial(parent.send, Progress("Tuning", done, len(cases))))
        after = time_step(step).milliseconds
        parent.send(Notice(f"{name}: {before:.3f} ms before, {after:.3f} ms after"))

    path = tiles_file()
    try:
        tiles.save(path)
    except OSError as error:
        fix = "Set XDG_CACHE_HOME to a folder that you can write to, here and for the server."
        raise bad_setting(f"The tiles cannot be saved: {error}.", fix) from None
    parent.send(Notice(f"Saved {len(tiles.measured)} tiles in {path}. Delete it to undo this."))
    plan = _plan(runner, capacity, 1, min(_CONTEXT, prompt_length), decodes=True)
    parent.send(Notice(_report(load, device, decoder, runner.lay_out(plan), read)))


def _report(load: Load, device: Device, decoder: Decoder, step: Step, read: ReadWeights) -> str:
    """The few layers stand for all of them, and the head counts once."""

    def layers() -> Tensor:
        return decoder.run_layers(step, None, None, None).settled()

    def whole() -> Tensor:
        return decoder.logits(decoder.run_layers(step, None, None, None))

    spec, built = load.model.spec, len(decoder.spec.layers)
    more = len(spec.layers) / built - 1
    times = time_step(lambda: whole).milliseconds, time_step(lambda: layers).milliseconds
    step_bytes = read.during(whole) + more * read.during(layers)
    bandwidth = measure_bandwidth(device.torch_device)
    weights = spec.quantisation.method if spec.quantisation else device.dtype_name
    versions = ", ".join(f"{name} {number}" for name, number in device_facts().versions.items())
    lines = [
        f"Inspan {__version__}, {versions}",
        f"Card: {device.name}",
        f"Model: {load.settings.model}, {weights}, from {built} of {len(spec.layers)} layers",
        *describe_share(step_bytes, (times[0] + more * times[1]) / 1000, bandwidth),
    ]
    return "\n".join(["To paste into a report:", "```", *lines, "```"])


def _from_the_same_state(runner: Runner, decoder: Decoder, step: Step) -> Callable[[], Tensor]:
    """A step changes recurrent state, and two tiles are compared by their logits."""
    runner.pools.lay_out(step)  # attention's work lists depend on its tiles
    for stacks in runner.pools.copied.values():
        for stack in stacks:
            stack.zero_()
    return lambda: decoder.logits(decoder.run_layers(step, None, None, step.draw_tokens))


def _plan(runner: Runner, limits: Capacity, rows: int, length: int, decodes: bool) -> StepPlan:
    """The first step of some new requests or, once their prompts are cached, one that decodes."""
    scheduler, tokens = Scheduler(limits), random.Random(0)
    for row in range(rows):
        # Long enough that none ends while the other prompts are still being computed.
        scheduler.add(
            Request(row, tokens.choices(range(100), k=length - rows), rows + 2, Sampling())
        )
    while plan := scheduler.plan():
        if not decodes or plan.counts == [1] * rows:
            return plan
        scheduler.complete(runner.collect(runner.launch(plan)))
    raise AssertionError("the requests ended before they all decoded")


if __name__ == "__main__":
    run_child("Tuning", Load, lambda parent: _tune_all(parent, parent.take()), diagnosed)
