"""What the cache asks of each pool beside the full one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from inspan.core.protocol.pools import Capacity
from inspan.core.protocol.step import Copy, StepPlan
from inspan.scheduler.pages import PagePool
from inspan.scheduler.sequence import Sequence

Has = Callable[[bytes], bool]  # whether there is a page of that name


class Prefix(NamedTuple):
    pages: list[int]  # those that a sequence can skip
    shared: int  # how many it could, if full pages were all that it needed


class Policy(ABC):
    """Pages are named by the hashes of full ones. `copies` go out with the next plan."""

    def __init__(self, capacity: Capacity, index: int, copies: list[Copy], reuses: bool) -> None:
        self.pool = PagePool(capacity.pools[index].size)
        self._capacity = capacity
        self._page_size = capacity.page_size
        self._index = index
        self._copies = copies
        self._reuses = reuses

    @abstractmethod
    def resumable(self, sequence: Sequence, most: int, has: Has) -> int:
        """The most pages, up to `most`, that this pool lets it skip."""

    @abstractmethod
    def needs(self, sequence: Sequence, skipped: int) -> list[bytes]:
        """The names of the pages that it resumes from."""

    def promised(self, sequence: Sequence, skipped: int, most: int, other: Sequence) -> int:
        """How many pages, up to `most`, `other` is about to let it skip, if more than `skipped`."""
        return 0

    @abstractmethod
    def claim(self, sequence: Sequence, skipped: int) -> int:
        """How many pages must be available for it to start."""

    @abstractmethod
    def soon_after(self, fresh: int) -> int:
        """How many more the first steps of a prompt of `fresh` pages may take."""

    @abstractmethod
    def start(self, sequence: Sequence, prefix: Prefix) -> None: ...

    def extend(self, sequence: Sequence) -> bool:
        """Give it what it needs to go on at all. False if the pool has run out."""
        return True

    @abstractmethod
    def limit(self, sequence: Sequence, count: int) -> int:
        """How many of its next `count` tokens one step can compute."""

    @abstractmethod
    def after_planning(self, sequence: Sequence, plan: StepPlan) -> None:
        """It has just been given a row in `plan`."""

    @abstractmethod
    def after_computing(self, sequence: Sequence, new_pages: range) -> None:
        """A step has ended well, and has filled the pages at these indices."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None: ...
