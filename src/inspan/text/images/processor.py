"""Preparing pictures for one model, and placing them in a prompt."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import PIL.Image
from msgspec.structs import replace

from inspan.checkpoint.config import Config, Positive
from inspan.core.errors import InspanError, bad_setting
from inspan.core.model.vision import Colour, Image, VisionSpec
from inspan.families.common import require
from inspan.text.images.decoding import MAX_PIXELS, decode, refusal
from inspan.text.images.gemma3 import Gemma3Recipe
from inspan.text.images.gemma4 import Gemma4Recipe
from inspan.text.images.idefics3 import Idefics3Recipe
from inspan.text.images.pixtral import PixtralRecipe
from inspan.text.images.qwen3_5 import QwenRecipe
from inspan.text.images.recipe import Recipe
from inspan.text.tokenizer import Tokenizer

_RECIPES: dict[str, type[Recipe]] = {
    "gemma3": Gemma3Recipe,
    "gemma4": Gemma4Recipe,
    "idefics3": Idefics3Recipe,
    "pixtral": PixtralRecipe,
    "qwen3_5": QwenRecipe,
}
_FLAG = "--mm-processor-kwargs"


@dataclass(frozen=True)
class Picture:
    """One of a user's images, resized and tiled, that has no place in a prompt yet."""

    tiles: tuple[Image, ...]
    text: str

    @property
    def tokens(self) -> int:
        return sum(tile.rows * tile.columns for tile in self.tiles)


class ImageProcessor:
    """Any number of threads may use it at once."""

    def __init__(
        self,
        spec: VisionSpec,
        source: Path | Config,
        tokenizer: Tokenizer,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        recipe = _RECIPES[spec.kind]
        stored = source if isinstance(source, Config) else _read_config(source)
        config = stored.with_defaults(**recipe.DEFAULTS)
        require(config, do_resize=True)
        self._mean, self._spread = _normalisation(config)
        self._recipe = recipe(spec, config, tokenizer)
        if overrides:
            self._recipe = _overridden(recipe, spec, config, tokenizer, overrides)
        self.spec = replace(spec, most_tokens=self._recipe.most_tokens)
        self.placeholder = self._recipe.placeholder

    def prepare(self, source: bytes | PIL.Image.Image, max_pixels: int = MAX_PIXELS) -> Picture:
        tiles, text = self._recipe.prepare(decode(source, max_pixels))
        return Picture(tuple(map(self._as_image, tiles)), text)

    def encode(
        self, text: str, pictures: Sequence[Picture], encode: Callable[[str], list[int]]
    ) -> tuple[list[int], tuple[Image, ...]]:
        """`text` has a placeholder for each picture, and `encode` tokenises a text."""
        first, *pieces = text.split(self.placeholder)
        if len(pieces) != len(pictures):
            raise refusal(
                f"The prompt must have {self.placeholder} once for each image and nowhere else in "
                f"its text: it has {len(pieces)}, and needs {len(pictures)}."
            )
        # A picture's text is tokenised in its place, as its line breaks can join their neighbours.
        written = (picture.text + piece for picture, piece in zip(pictures, pieces, strict=True))
        short = encode(first + "".join(written))
        tiles = [tile for picture in pictures for tile in picture.tiles]
        if short.count(self.spec.image_token) != len(tiles):
            raise refusal(
                f"The prompt's text has {self._recipe.image_token}, which this model keeps for "
                "images. Take it out."
            )
        tokens: list[int] = []
        images: list[Image] = []
        for token in short:
            if token != self.spec.image_token:
                tokens.append(token)
                continue
            image = replace(tiles[len(images)], start=len(tokens))
            row = [token] * image.columns
            tokens += (row + self._recipe.row_break) * (image.rows - 1) + row
            images.append(image)
        return tokens, tuple(images)

    def _as_image(self, tile: PIL.Image.Image) -> Image:
        pixels = tile.tobytes()
        digest = hashlib.sha256(repr((tile.size, self._mean, self._spread)).encode())
        digest.update(pixels)
        return Image(
            start=0,
            rows=tile.height // self.spec.token_size,
            columns=tile.width // self.spec.token_size,
            gap=len(self._recipe.row_break),
            digest=digest.digest(),
            pixels=pixels,
            mean=self._mean,
            spread=self._spread,
        )


def _read_config(folder: Path) -> Config:
    """transformers 5 saves it as a section of the processor's config, which then comes first."""
    joined = Config.if_present(folder / "processor_config.json")
    apart = folder / "preprocessor_config.json"
    return joined.section("image_processor") or Config.if_present(apart)


def _normalisation(config: Config) -> tuple[Colour, Colour]:
    """The mean and the spread, in steps of a pixel's byte."""
    is_rescaled = config.get("do_rescale", bool, True)
    step = config.get("rescale_factor", Positive, 1 / 255) if is_rescaled else 1.0
    if not config.get("do_normalize", bool, True):
        config = config.changed(image_mean=[0] * 3, image_std=[1] * 3)

    def colour(key: str, of_three: Any) -> Colour:
        red, green, blue = config.get(key, of_three, [0.5] * 3)
        return red / step, green / step, blue / step

    return colour("image_mean", Colour), colour("image_std", tuple[Positive, Positive, Positive])


def _overridden(
    recipe: type[Recipe],
    spec: VisionSpec,
    config: Config,
    tokenizer: Tokenizer,
    overrides: Mapping[str, Any],
) -> Recipe:
    """The files have been read once without the flag, so any fault now is the flag's."""
    fix = f"For this model it takes {', '.join(recipe.KEYS)}, as in preprocessor_config.json."
    if unknown := sorted(overrides.keys() - recipe.KEYS):
        raise bad_setting(f"{_FLAG} has the key {unknown[0]!r}.", fix)
    if "size" in overrides:  # these older keys would win over it
        config = config.changed(min_pixels=None, max_pixels=None)
    changed = config.changed(**overrides)
    changed.path = Path(_FLAG)
    try:
        return recipe(spec, changed, tokenizer)
    except InspanError as error:
        raise bad_setting(error.seen, fix) from None
