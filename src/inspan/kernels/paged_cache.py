"""The cache's layout, and how a step's rows lie in it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int32]


class LayerCache(NamedTuple):
    """Both are [pages, KV heads, page size, head size], and hold garbage until written."""

    keys: Tensor
    values: Tensor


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


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """With `counts[i]` items for each i: every item's i, and its index among that i's items."""
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    firsts = counts.cumsum(dtype=np.int32) - counts
    return owners, np.arange(len(owners), dtype=np.int32) - firsts[owners]
