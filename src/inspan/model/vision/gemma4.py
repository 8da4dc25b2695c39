"""Gemma 4's tower: blocks like its text model's, with rope over rows and columns."""

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import rms_norm

from inspan.core.model.spec import ModelSpec
from inspan.core.model.vision import CLIP_BOUNDS, Image
from inspan.model.vision.attention import grid_angles
from inspan.model.vision.encoder import Encoder
from inspan.model.vision.layers import ACTIVATIONS, Layer, Parts
from inspan.model.vision.tower import Tower


class Gemma4Tower(Tower):
    def _load(self, model: ModelSpec, parts: Parts) -> None:
        spec, stacked, hidden = parts.spec, parts.weights.stacked, parts.spec.hidden_size
        self._embed = parts.patch_embedding(bias=False)
        self._rows = stacked({"vision_rows": spec.side}, hidden)
        self._columns = stacked({"vision_columns": spec.side}, hidden)
        self._encoder = Encoder(parts, make_block=_Block)
        self._standard = None
        if spec.standardised:
            self._standard = stacked({"vision_mean": hidden}), stacked({"vision_scale": hidden})
        self._output = parts.linear({"projector_output": model.hidden_size}, hidden, bias=False)

    def _patches(self, image: Image) -> Tensor:
        """It takes 2x - 1 of what the processor makes, with each pixel's colours together."""
        halves = tuple(spread / 2 for spread in image.spread)
        mean = tuple(mean + half for mean, half in zip(image.mean, halves, strict=True))
        patches = super()._patches(replace(image, mean=mean, spread=halves))
        return torch.unflatten(patches, 2, (3, -1)).mT.flatten(2)

    def _features(self, patches: Tensor) -> Tensor:
        spec, (rows, columns, _) = self._spec, patches.shape
        grid = self._embed(patches).float()
        grid.add_(self._rows[:rows, None]).add_(self._columns[:columns])
        grid = self._encoder(grid, grid_angles(spec, patches, staggered=False))
        pooled = self._blocks(grid).mean(1) * spec.hidden_size**0.5
        if self._standard:
            mean, scale = self._standard
            pooled = (pooled - mean) * scale
        return self._output(rms_norm(pooled, [spec.hidden_size], eps=spec.norm_eps).to(self._dtype))


class _Block:
    def __init__(self, parts: Parts) -> None:
        spec, hidden = parts.spec, parts.spec.hidden_size
        self._spec = spec
        self._head_size = size = hidden // spec.heads
        self._mixer_norm = parts.rms_norm("vision_mixer_norm")
        self._query, self._key, self._value, self._output = (
            _linear(parts, f"vision_{part}", hidden, hidden)
            for part in ("query", "key", "value", "attention_output")
        )
        self._query_gain = parts.weights.stacked({"vision_query_norm": size})
        self._key_gain = parts.weights.stacked({"vision_key_norm": size})
        self._mixer_post_norm = parts.rms_norm("vision_mixer_post_norm")
        self._feed_forward_norm = parts.rms_norm("vision_feed_forward_norm")
        self._gate = _linear(parts, "vision_gate", spec.width, hidden)
        self._up = _linear(parts, "vision_up", spec.width, hidden)
        self._down = _linear(parts, "vision_down", hidden, spec.width)
        self._feed_forward_post_norm = parts.rms_norm("vision_feed_forward_post_norm")

    def project(self, stream: Tensor) -> Tensor:
        x, size = self._mixer_norm(stream), self._head_size

        def heads(linear: Layer, gain: Tensor | None = None) -> Tensor:
            own = rms_norm(linear(x).view(len(x), -1, size).float(), [size], gain, eps)
            return own.to(x.dtype)

        eps = self._spec.norm_eps
        queries = heads(self._query, self._query_gain.float() * size**0.5)  # scores are not scaled
        keys = heads(self._key, self._key_gain.float())
        return torch.cat([_in_ropes_order(queries), _in_ropes_order(keys), heads(self._value)], 1)

    def add(self, stream: Tensor, attended: Tensor) -> None:
        stream += self._mixer_post_norm(self._output(attended))
        x = self._feed_forward_norm(stream)
        inner = ACTIVATIONS[self._spec.activation](self._gate(x)) * self._up(x)
        stream += self._feed_forward_post_norm(self._down(inner))


def _in_ropes_order(heads: Tensor) -> Tensor:
    """A head's first half turns with the column, in pairs within it, and its second with the row.

    Queries and keys are moved alike, so their scores stay the same.
    """
    quarters = heads.chunk(4, 2)
    return torch.cat([quarters[index] for index in (2, 0, 3, 1)], 2)


def _linear(parts: Parts, part: str, outputs: int, inputs: int) -> Layer:
    linear = parts.linear({part: outputs}, inputs, bias=False)
    if not parts.spec.clipped:
        return linear
    bounds = parts.weights.stacked({f"{part}_{bound}": 1 for bound in CLIP_BOUNDS})
    low, high, least, most = bounds.to(parts.dtype).split(1)
    return lambda x: linear(x.clamp(low, high)).clamp_(least, most)
