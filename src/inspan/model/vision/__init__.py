"""Vision towers: from an image's pixels to the embeddings of its tokens."""

from collections.abc import Callable

import torch

from inspan.core.model.spec import ModelSpec
from inspan.model.vision.gemma4 import Gemma4Tower
from inspan.model.vision.layers import Parts
from inspan.model.vision.pixtral import PixtralTower
from inspan.model.vision.qwen3_5 import QwenTower
from inspan.model.vision.siglip import Gemma3Tower, Idefics3Tower
from inspan.model.vision.tower import Tower
from inspan.model.weights import Weights

__all__ = ["Tower", "load_tower"]

_TOWERS: dict[str, Callable[[ModelSpec, Parts, int], Tower]] = {
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
    "idefics3": Idefics3Tower,
    "pixtral": PixtralTower,
    "qwen3_5": QwenTower,
}


def load_tower(
    spec: ModelSpec,
    weights: Weights,
    activation_dtype: torch.dtype,
    threads: int = 1,
    after_layer: Callable[[], None] = lambda: None,
) -> Tower:
    """The whole of it, on any rank. `threads` is how many cores it may use on a CPU."""
    assert spec.vision
    parts = Parts(spec.vision, weights, activation_dtype, after_layer)
    return _TOWERS[spec.vision.kind](spec, parts, threads)
