"""SigLIP: an encoder for squares of one size, with a learned position for each patch."""

from torch import Tensor

from inspan.model.vision.encoder import Encoder
from inspan.model.vision.layers import Parts


class Siglip:
    def __init__(self, parts: Parts) -> None:
        self._embed = parts.patch_embedding(bias=True)
        self._positions = parts.position_table()
        self._encoder = Encoder(parts)
        self._norm = parts.layer_norm("vision_final_norm")

    def __call__(self, patches: Tensor) -> Tensor:
        return self._norm(self._encoder(self._embed(patches).float().add_(self._positions)))
