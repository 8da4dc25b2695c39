"""Pixtral, as Mistral 3 has it: blocks like Llama's, with rope over rows and columns."""

from torch import Tensor

from inspan.core.model.spec import ModelSpec
from inspan.model.vision.attention import grid_angles
from inspan.model.vision.encoder import Encoder
from inspan.model.vision.layers import ACTIVATIONS, Parts
from inspan.model.vision.tower import Tower


class PixtralTower(Tower):
    def _load(self, model: ModelSpec, parts: Parts) -> None:
        spec, size = parts.spec, model.hidden_size
        hidden, bias = spec.hidden_size, spec.projector_bias
        self._embed = parts.patch_embedding(bias=False)
        self._first_norm = parts.rms_norm("vision_first_norm")
        self._encoder = Encoder(parts, llama_like=True)
        self._norm = parts.rms_norm("projector_norm", model.norm_eps)
        self._merger = parts.linear({"projector_merger": hidden}, hidden * spec.merge**2, False)
        self._inner = parts.linear({"projector_inner": size}, hidden, bias)
        self._activation = ACTIVATIONS[spec.projector_activation]
        self._output = parts.linear({"projector_output": size}, size, bias)

    def _features(self, patches: Tensor) -> Tensor:
        angles = grid_angles(self._spec, patches, staggered=True)
        grid = self._norm(self._encoder(self._first_norm(self._embed(patches)), angles))
        merged = self._merger(self._blocks(grid).transpose(1, 2).flatten(1))
        return self._output(self._activation(self._inner(merged)))
