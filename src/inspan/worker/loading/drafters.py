"""Loading the drafter that was asked for."""

from collections.abc import Callable
from pathlib import Path

import torch
from msgspec.structs import replace

from inspan.core.errors import InspanError
from inspan.core.messages import Load
from inspan.core.spec import ModelSpec
from inspan.core.speculation import Mtp
from inspan.families import FAMILIES
from inspan.model.decoder import Decoder
from inspan.model.drafters.base import Drafter
from inspan.model.drafters.mtp import MtpHead
from inspan.model.weights import Weights
from inspan.worker.device import Device
from inspan.worker.loading.checkpoint import CheckpointWeights
from inspan.worker.loading.dummy import RandomWeights
from inspan.worker.loading.scratch import release_scratch


def load_drafter(
    load: Load,
    device: Device,
    target: Decoder,
    length: int,
    begin: Callable[[int], Callable[[int], None]],
    notify: Callable[[str], None],
) -> Drafter | None:
    """`begin` is as for `load_weights`. None if it was only a default, and cannot be read."""
    assert isinstance(load.model.speculation.drafter, Mtp)
    spec = replace(target.spec, max_length=length)
    source = _mtp_source(load, spec)

    def build(place: torch.device) -> Drafter:
        shared = target.shared if place == device.place else {}
        weights = Weights(source, device.dtype, place, target.shard, shared=shared)
        return MtpHead(spec, target, device.kernels, weights)

    sizes: list[int] = []
    source.on_bytes = sizes.append
    try:
        build(torch.device("meta"))
    except InspanError as error:
        if getattr(load.settings, "speculative_config", None):
            raise
        notify(f"Drafting by lookups alone, without the MTP head. {error.seen}")
        return None
    source.on_bytes = begin(sum(sizes))
    drafter = build(device.place)
    release_scratch(device.place)
    return drafter


def _mtp_source(load: Load, spec: ModelSpec) -> CheckpointWeights | RandomWeights:
    path, names = Path(load.model.folder), FAMILIES[spec.family].mtp_names
    if load.settings.load_format == "dummy":
        return RandomWeights(path, spec, (load.settings.seed or 0) + 1, names)
    return CheckpointWeights.of_model(path, spec, names)
