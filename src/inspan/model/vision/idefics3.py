"""Idefics3: SigLIP, and one product over each block of patches."""

from torch import Tensor

from inspan.core.model.spec import ModelSpec
from inspan.model.vision.layers import Parts
from inspan.model.vision.siglip import Siglip
from inspan.model.vision.tower import Tower


class Idefics3Tower(Tower):
    def _load(self, model: ModelSpec, parts: Parts) -> None:
        self._siglip = Siglip(parts)
        block = parts.spec.hidden_size * parts.spec.merge**2
        self._output = parts.linear({"projector_output": model.hidden_size}, block, bias=False)

    def _features(self, patches: Tensor) -> Tensor:
        return self._output(self._blocks(self._siglip(patches)).flatten(1))
