"""Qwen3.5: a picture keeps its shape, and its area is brought between two bounds."""

import math
from typing import Any, ClassVar

from PIL import Image

from inspan.checkpoint.config import Config, Size
from inspan.core.model.vision import VisionSpec
from inspan.text.images.decoding import refusal
from inspan.text.images.recipe import Recipe
from inspan.text.tokenizer import Tokenizer

_MOST_ASPECT = 200


class QwenRecipe(Recipe):
    KEYS = ("size", "min_pixels", "max_pixels")
    DEFAULTS: ClassVar[dict[str, Any]] = {"resample": Image.Resampling.BICUBIC}

    def __init__(self, spec: VisionSpec, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(spec, config, tokenizer)
        size, area = config.section("size") or config, spec.token_size**2
        self._least = config.get("min_pixels", Size, size.get("shortest_edge", Size, 64 * area))
        most = size.get("longest_edge", Size, spec.most_tokens * area)
        self._most = config.get("max_pixels", Size, most)
        # Rounding a thin picture's edges up to whole tokens can take it past either bound.
        low, high = self._least / area, self._most / area
        grown = (math.sqrt(low * _MOST_ASPECT) + 1) * (math.sqrt(low / _MOST_ASPECT) + 1)
        self.most_tokens = int(max(grown, high, math.sqrt(high * _MOST_ASPECT)))

    def prepare(self, picture: Image.Image) -> tuple[list[Image.Image], str]:
        if max(picture.size) > _MOST_ASPECT * min(picture.size):
            raise refusal(
                f"An image has {picture.width} × {picture.height} pixels, and this model takes "
                f"none with one edge over {_MOST_ASPECT} times the other. Crop or pad it."
            )
        unit, area = self._spec.token_size, picture.width * picture.height
        columns, rows = (round(edge / unit) for edge in picture.size)
        if columns * rows * unit**2 > self._most:
            shrink = math.sqrt(area / self._most)
            columns, rows = (max(1, math.floor(edge / shrink / unit)) for edge in picture.size)
        elif columns * rows * unit**2 < self._least:
            growth = math.sqrt(self._least / area)
            columns, rows = (math.ceil(edge * growth / unit) for edge in picture.size)
        return [self._resized(picture, columns * unit, rows * unit)], self.image_token
