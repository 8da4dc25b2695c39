"""Qwen3-VL and Qwen3.5: learned positions stretched to the image, and rope in two dimensions."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from inspan.core.model.spec import ModelSpec
from inspan.model.vision.attention import grid_angles
from inspan.model.vision.encoder import Encoder
from inspan.model.vision.layers import ACTIVATIONS, Layer, Linear, Parts
from inspan.model.vision.tower import Tower


class QwenTower(Tower):
    def _load(self, model: ModelSpec, parts: Parts) -> None:
        spec = parts.spec
        of_video = parts.patch_embedding(bias=True)
        by_frame = of_video.weight.view(spec.hidden_size, 3, spec.frames, -1)
        # Frames are equal. Arithmetic on the meta device would import torch's compiler.
        still = by_frame[:, :, 0] if by_frame.is_meta else by_frame.float().sum(2)
        self._embed = Linear(still.flatten(1), of_video.bias)
        self._positions = parts.position_table()
        self._encoder = Encoder(parts, joined_qkv=True)
        self._norm = parts.layer_norm("projector_norm")
        self._project = _projector(parts, "projector", model.hidden_size)
        self._deepstack: dict[int, tuple[Layer, Layer]] = {}
        for index, layer in enumerate(spec.deepstack):
            own = parts.of_layer(index)
            norm = own.layer_norm("deepstack_norm", spec.merge**2)
            self._deepstack[layer] = norm, _projector(own, "deepstack", model.hidden_size)

    def _features(self, patches: Tensor) -> Tensor:
        deeper = []

        def tap(layer: int, grid: Tensor) -> None:
            if layer in self._deepstack:
                norm, project = self._deepstack[layer]
                deeper.append(project(norm(self._blocks(grid).flatten(1))))

        angles = grid_angles(self._spec, patches, staggered=False)
        grid = self._norm(self._encoder(self._embedded(patches), angles, tap))
        embeddings = self._project(self._blocks(grid).flatten(1))
        return torch.cat([embeddings, *deeper], 1) if deeper else embeddings

    def _embedded(self, patches: Tensor) -> Tensor:
        table = self._positions.float().permute(2, 0, 1)[None]
        stretched = interpolate(table, patches.shape[:2], mode="bilinear", align_corners=True)
        return self._embed(patches).float().add_(stretched[0].permute(1, 2, 0))


def _projector(parts: Parts, name: str, outputs: int) -> Layer:
    block = parts.spec.hidden_size * parts.spec.merge**2
    inner = parts.linear({f"{name}_inner": block}, block, bias=True)
    activation = ACTIVATIONS[parts.spec.projector_activation]
    output = parts.linear({f"{name}_output": outputs}, block, bias=True)
    return lambda blocks: output(activation(inner(blocks)))
