"""SigLIP's encoder, and the towers that are built on it."""

from torch import Tensor

from inspan.core.model.spec import ModelSpec
from inspan.model.vision.encoder import Encoder
from inspan.model.vision.layers import Parts
from inspan.model.vision.tower import Tower


class Siglip:
    def __init__(self, parts: Parts) -> None:
        self._embed = parts.patch_embedding(bias=True)
        self._positions = parts.position_table()
        self._encoder = Encoder(parts)
        self._norm = parts.layer_norm("vision_final_norm")

    def __call__(self, patches: Tensor) -> Tensor:
        return self._norm(self._encoder(self._embed(patches).float().add_(self._positions)))


class Gemma3Tower(Tower):
    def _load(self, model: ModelSpec, parts: Parts) -> None:
        self._siglip = Siglip(parts)
        self._norm = parts.rms_norm("projector_norm", plus_one=True)
        outputs = {"projector_output": model.hidden_size}
        self._output = parts.linear(outputs, parts.spec.hidden_size, bias=False)

    def _features(self, patches: Tensor) -> Tensor:
        return self._output(self._norm(self._blocks(self._siglip(patches)).mean(1)))


class Idefics3Tower(Tower):
    def _load(self, model: ModelSpec, parts: Parts) -> None:
        self._siglip = Siglip(parts)
        block = parts.spec.hidden_size * parts.spec.merge**2
        self._output = parts.linear({"projector_output": model.hidden_size}, block, bias=False)

    def _features(self, patches: Tensor) -> Tensor:
        return self._output(self._blocks(self._siglip(patches)).flatten(1))
