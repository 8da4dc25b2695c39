"""Qwen3.5: learned positions stretched to the image's shape, and rope over rows and columns."""

from torch import Tensor
from torch.nn.functional import interpolate

from inspan.core.model.spec import ModelSpec
from inspan.model.vision.attention import grid_angles
from inspan.model.vision.encoder import Encoder
from inspan.model.vision.layers import ACTIVATIONS, Linear, Parts
from inspan.model.vision.tower import Tower


class QwenTower(Tower):
    def _load(self, model: ModelSpec, parts: Parts) -> None:
        spec = parts.spec
        block = spec.hidden_size * spec.merge**2
        of_video = parts.patch_embedding(bias=True)
        by_frame = of_video.weight.view(spec.hidden_size, 3, spec.frames, -1)
        # Frames are equal. Arithmetic on the meta device would import torch's compiler.
        still = by_frame[:, :, 0] if by_frame.is_meta else by_frame.float().sum(2)
        self._embed = Linear(still.flatten(1), of_video.bias)
        self._positions = parts.position_table()
        self._encoder = Encoder(parts, joined_qkv=True)
        self._norm = parts.layer_norm("projector_norm")
        self._inner = parts.linear({"projector_inner": block}, block, bias=True)
        self._activation = ACTIVATIONS[spec.projector_activation]
        self._output = parts.linear({"projector_output": model.hidden_size}, block, bias=True)

    def _features(self, patches: Tensor) -> Tensor:
        angles = grid_angles(self._spec, patches, staggered=False)
        grid = self._norm(self._encoder(self._embedded(patches), angles))
        return self._output(self._activation(self._inner(self._blocks(grid).flatten(1))))

    def _embedded(self, patches: Tensor) -> Tensor:
        table = self._positions.float().permute(2, 0, 1)[None]
        stretched = interpolate(table, patches.shape[:2], mode="bilinear", align_corners=True)
        return self._embed(patches).float().add_(stretched[0].permute(1, 2, 0))
