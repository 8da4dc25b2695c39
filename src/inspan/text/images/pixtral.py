"""Pixtral: a picture keeps its size up to a longest edge, and a token ends each row."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

from PIL import Image

from inspan.checkpoint.config import Config, Size
from inspan.core.model.vision import VisionSpec
from inspan.text.images.recipe import Recipe
from inspan.text.tekken import TEKKEN_FILE
from inspan.text.tokenizer import Tokenizer

_BREAK, _END = "[IMG_BREAK]", "[IMG_END]"


class PixtralRecipe(Recipe):
    KEYS = ("size",)
    DEFAULTS: ClassVar[dict[str, Any]] = {
        "resample": Image.Resampling.BICUBIC,
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
    }

    def __init__(self, spec: VisionSpec, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(spec, config, tokenizer)
        size = config.section("size")
        self._longest = size.get("longest_edge", Size) if size else spec.side * spec.patch_size
        self.most_tokens = math.ceil(self._longest / spec.token_size) ** 2
        self.row_break = [self._token(_BREAK)]
        self._text = self.image_token + self._spelling(self._token(_END))
        # mistral-common and transformers differ here, which can make a row of tokens.
        self._whole: Callable[[float], int] = (
            round if tokenizer.path.name == TEKKEN_FILE else math.floor
        )

    def prepare(self, picture: Image.Image) -> tuple[list[Image.Image], str]:
        shrink, unit = max(1, max(picture.size) / self._longest), self._spec.token_size
        width, height = (
            unit * max(1, math.ceil(self._whole(edge / shrink) / unit)) for edge in picture.size
        )
        return [self._resized(picture, width, height)], self._text
