"""Gemma 3: every picture is stretched to the tower's square."""

from typing import Any, ClassVar

from PIL import Image

from inspan.checkpoint.config import Config
from inspan.core.model.vision import VisionSpec
from inspan.families.common import require
from inspan.text.images.recipe import Recipe
from inspan.text.tokenizer import Tokenizer


class Gemma3Recipe(Recipe):
    KEYS = ("do_pan_and_scan",)
    DEFAULTS: ClassVar[dict[str, Any]] = {"resample": Image.Resampling.BILINEAR}

    def __init__(self, spec: VisionSpec, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(spec, config, tokenizer)
        require(config, do_pan_and_scan=False)
        self.placeholder, self._end = map(self._spelling, spec.marks)

    def prepare(self, picture: Image.Image) -> tuple[list[Image.Image], str]:
        side = self._spec.side * self._spec.patch_size
        text = f"\n\n{self.placeholder}{self.image_token}{self._end}\n\n"
        return [self._resized(picture, side, side)], text
