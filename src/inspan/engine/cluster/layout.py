"""Which node each rank goes to."""

from collections import Counter
from collections.abc import Sequence


def pack(free: Sequence[int], tensor_size: int, stages: int) -> list[int]:
    """For GPUs: as few machines as possible. Gives each rank an index into `free`."""
    left = list(free)
    ranks: list[int] = []
    while wanted := tensor_size * stages - len(ranks):
        # The smallest node that takes all the rest leaves the large ones to other replicas.
        if roomy := [node for node, room in enumerate(left) if room >= wanted]:
            return ranks + [min(roomy, key=left.__getitem__)] * wanted
        node = max(range(len(left)), key=left.__getitem__)
        count = left[node] // tensor_size * tensor_size or left[node]
        ranks += [node] * count
        left[node] -= count
    return ranks


def spread(free: Sequence[int], tensor_size: int, stages: int) -> list[int]:
    """For CPUs: as many machines as possible, since ranks on one share its memory bandwidth.

    A pipeline is spread by stages, and a lone tensor group by ranks.
    """
    taken: Counter[int] = Counter()

    def emptiest(wanted: int) -> int | None:
        roomy = [node for node, room in enumerate(free) if room - taken[node] >= wanted]
        return min(roomy, key=lambda node: (taken[node], -free[node]), default=None)

    def deal(count: int, unit: int) -> list[int]:
        dealt: list[int] = []
        while len(dealt) < count and (node := emptiest(unit)) is not None:
            taken[node] += unit
            dealt += [node] * unit
        return sorted(dealt)

    whole = deal(tensor_size * stages, tensor_size) if stages > 1 else []
    return whole + deal(tensor_size * stages - len(whole), 1)
