"""What each family of tower must say about its pictures."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from PIL import Image

from inspan.checkpoint.config import Config
from inspan.checkpoint.files import damaged
from inspan.core.model.vision import VisionSpec
from inspan.text.tokenizer import Tokenizer


class Recipe(ABC):
    # The keys of preprocessor_config.json that it reads, beside those that all families share.
    KEYS: ClassVar[tuple[str, ...]] = ()
    DEFAULTS: ClassVar[dict[str, Any]]

    def __init__(self, spec: VisionSpec, config: Config, tokenizer: Tokenizer) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self._resample = config.get("resample", Image.Resampling)
        self.image_token = self._spelling(spec.image_token)
        self.placeholder = self.image_token  # what the chat template writes for a picture
        self.most_tokens = spec.most_tokens  # of one tile
        self.row_break: list[int] = []  # the tokens between a tile's rows

    @abstractmethod
    def prepare(self, picture: Image.Image) -> tuple[list[Image.Image], str]:
        """Its tiles, and the text that stands for it, with one `image_token` for each tile."""

    def _resized(self, picture: Image.Image, width: int, height: int) -> Image.Image:
        return picture.resize((width, height), self._resample)

    def _spelling(self, token: int) -> str:
        spelling = self._tokenizer.piece(token)
        if not spelling or self._tokenizer.encode(spelling, add_special_tokens=False) != [token]:
            raise self._lacks(f"with the id {token}")
        return spelling

    def _token(self, spelling: str) -> int:
        token = self._tokenizer.token_id(spelling)
        if token is None:
            raise self._lacks(spelling)
        return token

    def _lacks(self, token: str) -> Exception:
        return damaged(
            self._tokenizer.path,
            f"has a tokenizer without the special token {token}, which images need",
            "Use the model's own tokenizer, or pass --language-model-only.",
        )
