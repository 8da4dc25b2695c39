"""How a model is cut among unequal ranks, and what they report so that the engine can choose."""

from collections.abc import Sequence
from itertools import accumulate

import msgspec

from inspan.core.protocol.pools import StepLimits


class Cuts(msgspec.Struct, frozen=True, tag=True):
    """What is left empty is even."""

    layers: tuple[int, ...] = ()  # how many each stage has
    shares: tuple[int, ...] = ()  # each rank's, against the others of its stage
    devices: tuple[str, ...] = ()  # that they were made for

    def shares_of(self, stage: int, ranks: int) -> tuple[int, ...]:
        return self.shares[stage * ranks : (stage + 1) * ranks] or (1,) * ranks


class Measure(msgspec.Struct, frozen=True, tag=True):
    """Where the devices differ, this comes before the Cuts, and asks for Measured."""

    limits: StepLimits


class BlockCost(msgspec.Struct, frozen=True):
    """In bytes, for a whole block."""

    held: int
    read: int  # by one token
    cached: int = 0  # for each token of a context
    heads: int = 0  # if ranks can split it only between so many
    splits_cache: bool = True


class Measured(msgspec.Struct, frozen=True, tag=True):
    """A rank's speed, and the whole model as that rank would hold it."""

    bytes_per_second: float  # of weights, in one token's products
    layers: list[list[BlockCost]]
    embedding: int
    head: int | None  # None if it is the embedding
    tower: int = 0


def deal(count: int, shares: Sequence[int]) -> list[int]:
    """Where each part of `count` starts, and then `count`. None is empty, if there are enough."""
    parts, total = len(shares), sum(shares)
    if count < parts or len(set(shares)) == 1:  # the first parts are the larger ones
        return [-(-count * index // parts) for index in range(parts + 1)]
    edges = [0]
    for index, so_far in enumerate(accumulate(shares), 1):
        nearest = (2 * count * so_far + total) // (2 * total)
        edges.append(min(max(nearest, edges[-1] + 1), count - parts + index))
    return edges
