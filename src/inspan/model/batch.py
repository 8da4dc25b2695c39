"""The tensors of one step."""

from dataclasses import dataclass

from torch import Tensor

from inspan.kernels.paged_cache import AttentionLayout
from inspan.kernels.recurrent_state import StateLayout


@dataclass
class Batch:
    """Tokens of all rows lie end to end. The first three tensors have an entry for each token."""

    sources: Tensor  # see kernels.embed
    positions: Tensor
    places: Tensor  # where in the cache, see kernels.rope
    last_tokens: Tensor  # by slot
    attention: AttentionLayout
    scored: Tensor | None  # the tokens whose logits are wanted; None for all
    windowed: tuple[Tensor, AttentionLayout] | None = None  # window layers' places and layout
    states: StateLayout | None = None
    rope_positions: Tensor | None = None  # [tokens, 3], if they are not simply `positions`
    image_features: tuple[Tensor, Tensor] | None = None  # some tokens, and their embeddings
