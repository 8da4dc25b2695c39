"""Gemma 4: a picture keeps its shape, and grows or shrinks to fill a budget of tokens."""

import math
from typing import Any, ClassVar, Literal

from PIL import Image

from inspan.checkpoint.config import Config
from inspan.checkpoint.files import damaged
from inspan.core.model.vision import VisionSpec
from inspan.text.images.recipe import Recipe
from inspan.text.tokenizer import Tokenizer


class Gemma4Recipe(Recipe):
    KEYS = ("max_soft_tokens",)
    DEFAULTS: ClassVar[dict[str, Any]] = {
        "resample": Image.Resampling.BICUBIC,
        "do_normalize": False,
    }

    def __init__(self, spec: VisionSpec, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(spec, config, tokenizer)
        budgets = Literal[70, 140, 280, 560, 1120]
        self.most_tokens = config.get("max_soft_tokens", budgets, spec.most_tokens)
        if self.most_tokens * spec.merge > spec.side:
            raise damaged(config.path, "has more max_soft_tokens than the tower has positions for")
        begin, end = map(self._spelling, spec.marks)
        self._text = begin + self.image_token + end

    def prepare(self, picture: Image.Image) -> tuple[list[Image.Image], str]:
        (width, height), unit = picture.size, self._spec.token_size
        growth = math.sqrt(self.most_tokens * unit**2 / (width * height))
        columns, rows = (math.floor(growth * edge / unit) for edge in picture.size)
        if not rows:
            columns, rows = min(width // height, self.most_tokens), 1
        elif not columns:
            columns, rows = 1, min(height // width, self.most_tokens)
        return [self._resized(picture, columns * unit, rows * unit)], self._text
