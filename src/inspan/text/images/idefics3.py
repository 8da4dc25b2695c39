"""Idefics3: a picture is cut into labelled tiles, and a small copy of the whole comes last."""

import math
from typing import Any, ClassVar

from PIL import Image

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.files import damaged
from inspan.core.model.vision import VisionSpec
from inspan.text.images.recipe import Recipe
from inspan.text.tokenizer import Tokenizer

_EDGE = "<fake_token_around_image>"
_MOST_EDGE = 4096


class Idefics3Recipe(Recipe):
    KEYS = ("size", "do_image_splitting")
    DEFAULTS: ClassVar[dict[str, Any]] = {"resample": Image.Resampling.LANCZOS}

    def __init__(self, spec: VisionSpec, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(spec, config, tokenizer)
        self._seen = spec.side * spec.patch_size  # a tile's last pixels may fill no patch
        self._tile = _longest_edge(config, "max_image_size", self._seen)
        if self._tile // spec.patch_size != spec.side:
            raise damaged(config.path, f"has tiles of {self._tile}, for a tower of {self._seen}")
        self._longest = _longest_edge(config, "size", 4 * self._tile)
        self._splits = config.get("do_image_splitting", bool, True)

    def prepare(self, picture: Image.Image) -> tuple[list[Image.Image], str]:
        tile = self._tile
        picture = self._resized(picture, *self._first_size(picture.size))
        if self._splits:
            long = math.ceil(max(picture.size) / tile) * tile
            width, height = (math.ceil(edge / tile) * tile for edge in _scaled(picture.size, long))
            picture = self._resized(picture, width, height)
        tiles, text = [], ""
        if self._splits and picture.size != (tile, tile):
            for row in range(picture.height // tile):
                for column in range(picture.width // tile):
                    tiles.append(self._tile_at(picture, column * tile, row * tile))
                    text += f"{_EDGE}<row_{row + 1}_col_{column + 1}>{self.image_token}"
                text += "\n"
            text += "\n"
        tiles.append(self._tile_at(self._resized(picture, tile, tile), 0, 0))
        return tiles, f"{text}{_EDGE}<global-img>{self.image_token}{_EDGE}"

    def _first_size(self, size: tuple[int, int]) -> tuple[int, int]:
        width, height = _scaled(size, self._longest, even=True)
        if max(width, height) > _MOST_EDGE:
            return _scaled((width, height), _MOST_EDGE)
        return width, height

    def _tile_at(self, picture: Image.Image, left: int, top: int) -> Image.Image:
        return picture.crop((left, top, left + self._seen, top + self._seen))


def _longest_edge(config: Config, key: str, default: int) -> int:
    size = config.section(key)
    return int(size.get("longest_edge", Size)) if size else default


def _scaled(size: tuple[int, int], long: int, even: bool = False) -> tuple[int, int]:
    """The same shape with this longer edge. It rounds as the model's own processor does."""
    width, height = size
    aspect = width / height
    short = int(long / aspect if width >= height else long * aspect)
    short = max(1, short + (short % 2 if even else 0))
    return (long, short) if width >= height else (short, long)
