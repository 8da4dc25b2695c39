"""From a checkpoint to a decoder that has passed its self-check."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from inspan.checkpoint.files import damaged
from inspan.core.protocol.messages import Load
from inspan.worker.device import Device
from inspan.worker.fallback.decoder import TransformersDecoder
from inspan.worker.fallback.self_check import check_against_plain_pass
from inspan.worker.fallback.source import Source, refusing_failures
from inspan.worker.fallback.tracing import trace_attention
from inspan.worker.loading.leftovers import is_needless, refuse_lost_tensors, tell_of_unused
from inspan.worker.loading.scratch import release_scratch


def load_fallback(
    load: Load,
    device: Device,
    length: int,
    begin: Callable[[int], Callable[[int], None]],
    tick: Callable[[], None],
    notify: Callable[[str], None],
) -> TransformersDecoder:
    """`begin` is as for `CheckedWeights`. `tick` tells the watchdog of progress."""
    settings, dtype = load.settings, device.activation_dtype
    if not device.is_gpu:
        torch.set_num_threads(max(device.kernels.threads, torch.get_num_threads()))
        if dtype != device.dtype:
            notify(f"On a CPU, transformers holds the weights in float32, not {device.dtype_name}.")
    source = Source(load.model.folder, settings)
    size = sum(weight.nbytes for weight in source.build(dtype, torch.device("meta")).parameters())
    advance = begin(size)
    with register_module_parameter_registration_hook(lambda *_: tick()):
        if settings.load_format == "dummy":
            torch.manual_seed(settings.seed or 0)
            model = source.build(dtype, device.torch_device)
        else:
            model, report = source.load(dtype)
            _check_report(Path(load.model.folder), model, report, notify)
    for module in reversed(list(model.modules())):  # a part at a time, each a sign of life
        module.to(device.torch_device)
        tick()
    advance(size)

    with refusing_failures("a trial pass"):
        calls = trace_attention(model, length)
        decoder = TransformersDecoder(load.model.spec, device.kernels, model, calls, tick)
        check_against_plain_pass(decoder, model, device, settings.block_size, length)
    release_scratch(device.torch_device)
    return decoder


def _check_report(
    folder: Path, model: Any, report: dict[str, Any], notify: Callable[[str], None]
) -> None:
    """transformers makes up the weights that it does not find."""
    fix = "Check that config.json and the weights are of the same model."
    if missing := report["missing_keys"]:
        raise damaged(folder, f"has no tensor {min(missing)}", fix)
    if mismatched := report["mismatched_keys"]:
        name, stored, needed = min(mismatched)
        raise damaged(folder, f"holds {name} as {list(stored)}, not {list(needed)}", fix)
    unused = [name for name in report["unexpected_keys"] if not is_needless(name)]
    refuse_lost_tensors(folder, unused, list(model.state_dict()))
    tell_of_unused(unused, notify)
