"""The cache's layout, and how a step's rows lie in it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inspan.core.settings import KvCacheDtype

Ints = NDArray[np.int32]


class LayerCache(NamedTuple):
    """Both are [pages, KV heads, page size, head size], and hold garbage until written."""

    keys: Tensor
    values: Tensor
    key_scale: float = 1.0  # for fp8 alone: a key is what is stored, times this
    value_scale: float = 1.0

    @property
    def is_fp8(self) -> bool:
        return self.keys.dtype.itemsize == 1


def cache_dtype(setting: KvCacheDtype, model_dtype: torch.dtype) -> torch.dtype:
    if setting == "auto":
        return model_dtype
    return torch.float8_e5m2 if setting == "fp8_e5m2" else torch.float8_e4m3fn


class HeadExtras(NamedTuple):
    """What some models' attention takes beside the queries."""

    gates: Tensor | None = None  # laid out as the queries; the output is times their sigmoid
    sinks: Tensor | None = None  # [heads] in float32: the score of a key whose value is zero
    cap: float = 0.0  # if any, a key's score s becomes cap × tanh(s / cap)


NO_EXTRAS = HeadExtras()


class Rows(NamedTuple):
    """On the host: row i holds `counts[i]` tokens of `slots[i]`, from position `starts[i]`."""

    slots: Ints
    starts: Ints
    counts: Ints

    @property
    def decoding(self) -> int:
        """How many rows of a single token come first."""
        longer = np.flatnonzero(self.counts > 1)
        return int(longer[0]) if len(longer) else len(self.counts)

    @property
    def first_tokens(self) -> Ints:
        """Where each row begins among the step's tokens."""
        firsts: Ints = self.counts.cumsum(dtype=np.int32) - self.counts
        return firsts


@dataclass
class AttentionLayout:
    """Triton kernels read only the tensors, so a graph can replay them with new contents."""

    rows: Rows
    page_table: Tensor  # [slots, pages]
    pieces: Tensor  # see decode_attention
    merges: Tensor
    tiles: Tensor  # see prefill_attention
    window: int = 0  # if any: a query sees only so many keys, its own the last, and reads no other
    # For each token, if some see ahead within their row: the position after its last key.
    visible_ends: Tensor | None = None


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """With `counts[i]` items for each i: every item's i, and its index among that i's items."""
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    firsts = counts.cumsum(dtype=np.int32) - counts
    return owners, np.arange(len(owners), dtype=np.int32) - firsts[owners]
