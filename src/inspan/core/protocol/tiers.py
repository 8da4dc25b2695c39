"""The cache's tiers in host memory and on disk, and the transfers of pages between them."""

from typing import Literal

import msgspec

from inspan.core.protocol.step import Copy

# From the device to the host and back, from the host to the disk and back, and what a disk holds.
Way = Literal["save", "load", "write", "read", "list"]
DISK_ENTRY_BYTES = 44  # of a rank's index, for each page


class Tiers(msgspec.Struct, frozen=True):
    """Each tuple has a number for each pool. A page has the same number on every rank."""

    binding: str  # a digest of all that a page's bytes depend on, beside its name
    page_bytes: tuple[int, ...]  # over all ranks
    host: tuple[int, ...]  # pages
    disk: tuple[int, ...] = ()
    replica: int = 0


class Transfer(msgspec.Struct, tag=True, omit_defaults=True):
    """Pages of one pool, which move beside the steps. `upper` is the side nearer to the device.

    Saves and loads are made in order, and so are the disk's. Those of a pool that steps change in
    place come after the steps and `copies` that were sent before.
    """

    number: int
    way: Way
    pool: int
    upper: list[int] = []
    lower: list[int] = []
    names: list[bytes] = []  # for a disk
    date: int = 0  # in nanoseconds: of a write, or from which a listing erases what was written
    copies: list[Copy] = []  # in place of the next plan's
    is_parting: bool = False  # a sleep follows, for which the weights need host memory too


class Transferred(msgspec.Struct, tag=True, omit_defaults=True):
    """A rank's answer to a Transfer."""

    number: int
    failed: list[int] = []  # lower pages
    problem: str = ""  # why, in a line for the user
    listed: list[tuple[int, bytes, int]] = []  # each page of the disk, with its name and date


class TierUse(msgspec.Struct, frozen=True):
    """In bytes, over all ranks."""

    held: dict[str, int] = {}  # by tier
    moved: dict[str, int] = {}  # by way, since the last report
    failed: dict[str, int] = {}
