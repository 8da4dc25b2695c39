"""Speculative decoding: where drafts come from, and how many a step may check."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from inspan.core.model.spec import ModelSpec

MOST_DRAFTS = 31
Counts = NDArray[np.signedinteger[Any]]


class Lookup(msgspec.Struct, frozen=True):
    """Drafts are what followed the longest earlier match of the request's last tokens."""

    least: int = 4
    most: int = 16


class Mtp(msgspec.Struct, frozen=True, tag=True):
    """The checkpoint's own head, which is `ModelSpec.mtp_layer`."""


class DraftModel(msgspec.Struct, frozen=True, tag=True):
    folder: str
    spec: ModelSpec


class Assistant(msgspec.Struct, frozen=True, tag=True):
    """Gemma 4's. The lenders that its layers name are the target's layers."""

    folder: str
    spec: ModelSpec


class _Tapping(msgspec.Struct, frozen=True, tag=True):
    folder: str
    spec: ModelSpec
    taps: tuple[int, ...]  # the target's layers after which it reads the stream
    head_size: int  # its head may have only some of the target's tokens


class Convolution(msgspec.Struct, frozen=True):
    taps: int
    group: int  # so many of the stream's values share what a token changes in a tap


class Selector(msgspec.Struct, frozen=True):
    rank: int
    candidates: int


class Dflash(_Tapping, frozen=True):
    block_size: int  # that it was trained on: the newest token, or anchor, and then masks
    mask_token: int
    two_way: tuple[bool, ...]  # for each layer, whether a token sees the rest of its block
    anchor_guesses: bool  # then each token guesses the next, and not itself
    embedding_scale: float
    logit_scale: float
    logit_cap: float
    convolution: Convolution | None = None
    selector: Selector | None = None


class Eagle3(_Tapping, frozen=True):
    borrows_embedding: bool  # even if it stores a copy
    norms_residual: bool
    norms_all_taps: bool
    norms_each_tap: bool
    norms_feedback: bool


DrafterSpec = Mtp | DraftModel | Assistant | Dflash | Eagle3


class Speculation(msgspec.Struct, frozen=True):
    drafts: int = 0  # the most for one sequence in one step; 0 turns it off
    is_fixed: bool = False  # or each step checks as many as pay
    lookup: Lookup | None = None
    drafter: DrafterSpec | None = None
    fixed_kept: int | None = None  # for benchmarks on random weights: so many drafts always hold

    def offers(self, matches: Counts) -> Counts:
        """How many drafts a lookup's match of each length is good for."""
        offers: Counts = np.minimum(matches * (self.drafts if self.is_fixed else 1), self.drafts)
        return offers


class DraftCosts(msgspec.Struct, frozen=True):
    """What a rank could load of what was asked, and its times, unless the length is fixed."""

    speculation: Speculation = Speculation()
    trims: bool = False  # whether a row's count shrinks to the drafts that it has
    tokens: tuple[int, ...] = ()  # some sizes of a step that only decodes
    seconds: tuple[float, ...] = ()
    context_seconds: float = 0.0  # for each cached token that a row reads
    pass_seconds: float = 0.0  # of the drafter
    has_one_pass: bool = False  # for all of a row's drafts, rather than for each


NO_DRAFTS = DraftCosts()
