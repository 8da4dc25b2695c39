"""Where weights come from: a checkpoint's files, or a random generator."""

from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

import torch
from msgspec.structs import replace

from inspan.core.model.spec import ModelSpec
from inspan.core.protocol.messages import Load
from inspan.model.weights import WeightSource
from inspan.worker.loading.checkpoint import CheckpointWeights
from inspan.worker.loading.dummy import RandomWeights
from inspan.worker.loading.scratch import release_scratch, trimming

_Built = TypeVar("_Built")
_Build = Callable[[ModelSpec, WeightSource, torch.device], _Built]


def open_source(
    load: Load, notify: Callable[[str], None]
) -> tuple[ModelSpec, CheckpointWeights | RandomWeights]:
    """With the spec as the weights show it to be."""
    path, spec = Path(load.model.folder), load.model.spec
    if load.settings.load_format == "dummy":
        return spec, RandomWeights(path, spec, load.settings.seed or 0)
    source = CheckpointWeights.of_model(path, spec)
    if spec.tied_embeddings and source.has_own_head():
        notify("The stored head differs from the embedding, so the two are not tied.")
        spec = replace(spec, tied_embeddings=False)
    return spec, source


class CheckedWeights(Generic[_Built]):
    """A first `build` on the meta device checks every tensor, and adds up their bytes."""

    def __init__(self, load: Load, build: _Build[_Built], notify: Callable[[str], None]) -> None:
        spec, source = open_source(load, notify)
        sizes: list[int] = []
        source.on_bytes = sizes.append
        self.on_meta = build(spec, source, torch.device("meta"))
        if isinstance(source, CheckpointWeights) and load.placement.tensor_rank == 0:
            source.account(len(spec.layers), notify)
        self.size = sum(sizes)
        self._spec, self._source = spec, source

    def load(
        self,
        device: torch.device,
        build: _Build[_Built],
        begin: Callable[[int], Callable[[int], None]],
    ) -> _Built:
        """Once. `begin` is told the size, and returns what is told of each run as it is loaded."""
        advance = begin(self.size)
        self._source.on_bytes = trimming(advance) if device.type == "cpu" else advance
        built = build(self._spec, self._source, device)
        del self._source, self.on_meta
        release_scratch(device)
        return built
