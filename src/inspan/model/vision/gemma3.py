"""Gemma 3: SigLIP, and the mean of each block of patches."""

from torch import Tensor

from inspan.core.model.spec import ModelSpec
from inspan.model.vision.layers import Parts
from inspan.model.vision.siglip import Siglip
from inspan.model.vision.tower import Tower


class Gemma3Tower(Tower):
    def _load(self, model: ModelSpec, parts: Parts) -> None:
        self._siglip = Siglip(parts)
        self._norm = parts.rms_norm("projector_norm", plus_one=True)
        outputs = {"projector_output": model.hidden_size}
        self._output = parts.linear(outputs, parts.spec.hidden_size, bias=False)

    def _features(self, patches: Tensor) -> Tensor:
        return self._output(self._norm(self._blocks(self._siglip(patches)).mean(1)))
