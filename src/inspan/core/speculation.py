"""Speculative decoding: where drafts come from, and how many a step may check."""

import msgspec

from inspan.core.spec import ModelSpec

MOST_DRAFTS = 31


class Lookup(msgspec.Struct, frozen=True):
    """Drafts are what followed the longest earlier match of the request's last tokens."""

    least: int = 4
    most: int = 16


class Mtp(msgspec.Struct, frozen=True, tag=True):
    """The checkpoint's own head, which is `ModelSpec.mtp_layer`."""


class DraftModel(msgspec.Struct, frozen=True, tag=True):
    folder: str
    spec: ModelSpec


DrafterSpec = Mtp | DraftModel


class Speculation(msgspec.Struct, frozen=True):
    drafts: int = 0  # the most for one sequence in one step; 0 turns it off
    is_fixed: bool = False  # or each step checks as many as pay
    lookup: Lookup | None = None
    drafter: DrafterSpec | None = None
    fixed_kept: int | None = None  # for benchmarks on random weights: so many drafts always hold
