"""A model's vision tower, and an image as it travels from the front to that tower."""

from typing import Literal

import msgspec

TowerActivation = Literal["gelu", "gelu_tanh", "silu"]
Colour = tuple[float, float, float]
CLIP_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


class VisionSpec(msgspec.Struct, frozen=True, kw_only=True):
    """An encoder over square patches, and a projector that makes a token of each block of them."""

    kind: Literal["gemma3", "gemma4", "idefics3", "pixtral", "qwen3_5"]
    layers: int
    hidden_size: int
    heads: int
    width: int  # of a feed-forward
    activation: TowerActivation
    norm_eps: float
    patch_size: int
    side: int  # patches along the square that its positions were made for
    merge: int  # patches along a token's block
    most_tokens: int  # of one `Image`
    image_token: int  # stands in the prompt wherever a feature goes
    frames: int = 1  # times that a still image is repeated, for a tower that also takes video
    rope_theta: float = 0.0
    projector_activation: TowerActivation = "gelu"
    projector_bias: bool = False
    marks: tuple[int, ...] = ()  # the tokens around an image, where config.json names them
    # What the nth of these layers makes is added to the stream after the decoder's nth layer.
    deepstack: tuple[int, ...] = ()
    clipped: bool = False  # whether each product of a block has learned CLIP_BOUNDS
    standardised: bool = False  # whether pooled patches lose a learned mean, and are scaled
    two_way: bool = False  # for a kind whose config decides `is_two_way`

    @property
    def features_per_token(self) -> int:
        """Side by side, each as wide as the decoder's stream. The first is the embedding."""
        return 1 + len(self.deepstack)

    @property
    def token_size(self) -> int:
        """Pixels along a token's side."""
        return self.patch_size * self.merge

    @property
    def is_two_way(self) -> bool:
        """Whether an image's tokens all see each other, so that no step may end among them."""
        return self.two_way or self.kind == "gemma3"


class Image(msgspec.Struct, frozen=True, kw_only=True):
    """What a tower takes at once: a resized picture, or one tile of it.

    Its features replace the embeddings of `rows` runs of `columns` tokens, from `start` on.
    """

    start: int
    rows: int
    columns: int
    gap: int = 0  # ordinary tokens between one run and the next
    digest: bytes  # of all that decides its features
    pixels: bytes  # [rows × token size, columns × token size, RGB]
    mean: Colour = (0, 0, 0)  # the tower takes (pixel - mean) / spread
    spread: Colour = (1, 1, 1)

    @property
    def stop(self) -> int:
        return self.start + self.rows * (self.columns + self.gap) - self.gap

    def features_before(self, position: int) -> int:
        row, column = divmod(max(0, position - self.start), self.columns + self.gap)
        return min(row * self.columns + min(column, self.columns), self.rows * self.columns)

    def position_of(self, feature: int) -> int:
        return self.start + feature + feature // self.columns * self.gap
