"""Where weights come from: a checkpoint's files, or a random generator."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from msgspec.structs import replace

from inspan.core.model.spec import ModelSpec
from inspan.core.protocol.messages import Load
from inspan.model.weights import WeightSource
from inspan.worker.loading.checkpoint import CheckpointWeights
from inspan.worker.loading.dummy import RandomWeights
from inspan.worker.loading.scratch import release_scratch, trimming

_Built = TypeVar("_Built")


def load_weights(
    load: Load,
    device: torch.device,
    build: Callable[[ModelSpec, WeightSource, torch.device], _Built],
    begin: Callable[[int], Callable[[int], None]],
    notify: Callable[[str], None],
) -> _Built:
    """A first `build` on the meta device checks every tensor, and adds up their bytes.

    `begin` is told that total, and returns what is told of each run of bytes as it is loaded.
    """
    path, spec = Path(load.model.folder), load.model.spec
    source: CheckpointWeights | RandomWeights
    if load.settings.load_format == "dummy":
        source = RandomWeights(path, spec, load.settings.seed or 0)
    else:
        source = CheckpointWeights.of_model(path, spec)
        if spec.tied_embeddings and source.has_own_head():
            notify("The stored head differs from the embedding, so the two are not tied.")
            spec = replace(spec, tied_embeddings=False)
    sizes: list[int] = []
    source.on_bytes = sizes.append
    build(spec, source, torch.device("meta"))
    if isinstance(source, CheckpointWeights) and load.placement.tensor_rank == 0:
        source.account(len(spec.layers), notify)
    advance = begin(sum(sizes))
    source.on_bytes = trimming(advance) if device.type == "cpu" else advance
    built = build(spec, source, device)
    del source
    release_scratch(device)
    return built
