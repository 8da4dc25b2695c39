"""A table of embeddings that is looked up by hashes of a token and those before it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Longs = NDArray[np.int64]


class NgramTable(NamedTuple):
    """Each head has its own run of the rows. The first heads take pairs, the next triples."""

    multipliers: Longs  # of a token, of the one before it, and so on
    sizes: Longs  # of each head's run
    offsets: Longs
    read: Callable[[Longs], NDArray[np.uint8]]  # the bytes of some rows, on the host
    dtype: torch.dtype
    scale: float = 1.0

    def rows(self, windows: Longs, end_token: int) -> Longs:
        """[tokens, heads], from each token and those before it, which are -1 before the first.

        No n-gram reaches past an end token: all that lies there counts as that token.
        """
        earlier = windows[:, 1:]
        ended = np.logical_or.accumulate((earlier < 0) | (earlier == end_token), axis=1)
        tokens = np.concatenate([windows[:, :1], np.where(ended, end_token, earlier)], axis=1)
        hashes = np.bitwise_xor.accumulate(tokens * self.multipliers, axis=1)[:, 1:]
        hashes = hashes.repeat(len(self.sizes) // hashes.shape[1], axis=1)
        rows: Longs = hashes % self.sizes + self.offsets
        return rows
