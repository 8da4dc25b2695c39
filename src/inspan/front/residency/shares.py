"""Dividing the devices' memory between models, once, so that a model always gets the same. Pure.

Any models whose needs fit together still fit with their shares, and what they leave goes to their
caches in proportion. A model beside which no other fits is sized as if it were the only one.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from inspan.front.residency.policy import WHOLE, Claim


class Room(NamedTuple):
    """A device's bytes."""

    total: int
    budget: int  # for all the models together
    is_hosts: bool = False  # so the weights of a sleeper stay in it


class Need(NamedTuple):
    least: Mapping[int, int]  # bytes of each device
    is_fixed: bool = False  # by the user, so it does not grow


def claims_of(needs: Sequence[Need], rooms: Mapping[int, Room], most: int | None) -> list[Claim]:
    claims: list[dict[int, int]] = [{} for _ in needs]
    for device, room in rooms.items():
        users = [at for at, need in enumerate(needs) if device in need.least]
        budget = room.total if all(needs[at].is_fixed for at in users) else max(room.budget, 1)
        parts = {at: min(max(WHOLE * needs[at].least[device] // budget, 1), WHOLE) for at in users}
        for at, own in parts.items():
            others = [part for other, part in parts.items() if other != at]
            company = _fullest(others, (most or len(needs)) - 1, WHOLE - own)
            claims[at][device] = own if needs[at].is_fixed else WHOLE * own // (own + company)
    return list(claims)


def _fullest(parts: Sequence[int], most: int, limit: int) -> int:
    """The largest sum of at most `most` parts that is within the limit."""
    fewest = {0: 0}  # parts that make each sum
    for part in parts:
        for total, count in list(fewest.items()):
            if count < most and total + part <= limit:
                fewest[total + part] = min(fewest.get(total + part, most), count + 1)
    return max(fewest)
