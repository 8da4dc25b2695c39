"""A plan's rows as the host sees them, and the sizes of the buffers that hold them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inspan.core.protocol.step import StepPlan

Ints = NDArray[np.int32]


class Bucket(NamedTuple):
    """The most of each that a step's buffers take."""

    tokens: int
    decoding_rows: int
    prompts: int
    draws: int  # rows of logits: one for each token that decodes, and one for each prompt


class Rows:
    """Those that decode come first. Past a slot's known tokens, `starts` are upper bounds."""

    def __init__(self, plan: StepPlan, known_lengths: Ints) -> None:
        self.slots, self.starts, self.counts = np.array(
            [plan.slots, plan.starts, plan.counts], np.int32
        )
        self.ahead = known_lengths[self.slots] - self.starts  # how many known tokens are left
        self.yields = self.counts >= self.ahead
        prompts = np.flatnonzero(self.ahead > 1)
        self.decoding = int(prompts[0]) if len(prompts) else len(self.slots)
        self.firsts = _firsts(self.counts)  # among the step's tokens
        self.draws = self.counts.copy()
        self.draws[self.decoding :] = 1
        self.first_draws = _firsts(self.draws)
        sizes = self.counts.sum(), self.decoding, len(self.slots) - self.decoding, self.draws.sum()
        self.bucket = Bucket(*map(int, sizes))


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """With `counts[i]` items for each i: every item's i, and its index among that i's items."""
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return owners, np.arange(len(owners), dtype=np.int32) - _firsts(counts)[owners]


def _firsts(counts: Ints) -> Ints:
    firsts: Ints = counts.cumsum(dtype=np.int32) - counts
    return firsts
