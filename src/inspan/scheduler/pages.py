"""A pool of cache pages, with the index that finds them again by content."""

from collections import OrderedDict
from collections.abc import Iterable

from inspan.scheduler.ledger import Entry, Ledger


class PagePool:
    """A page is held by sequences, idle with content worth keeping, or blank.

    An idle page that has been let go is still found, and is the first to be evicted.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._leaving: OrderedDict[int, int] = OrderedDict()  # and the turn that let each go
        self._blank: list[int] = []
        self._next_untouched = 0
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}
        self._ledger: Ledger | None = None
        self.has = self._page_by_hash.__contains__

    def inherit(self, ledger: Ledger) -> None:
        """Before any other use: find the pages that it names, and keep it true from now on."""
        self.restore(entries := ledger.read())
        self._ledger = ledger
        for page, _, _ in entries:
            if page not in self._idle:
                ledger.erase(page)

    def restore(self, entries: list[Entry]) -> None:
        """Before any other use: these pages are idle, and the oldest is evicted first."""
        # Where dates are equal, a prefix's start tends to be lowest.
        for page, name, _ in sorted(entries, key=lambda entry: (entry[2], -entry[0])):
            if not self.has(name):
                self.publish(page, name)
                self._idle[page] = None
        self._next_untouched = max(self._idle, default=-1) + 1
        self._blank = [p for p in reversed(range(self._next_untouched)) if p not in self._idle]

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    @property
    def expendable(self) -> int:
        """How many can be taken before one that has not been let go."""
        return self.size - len(self._holders) - len(self._idle)

    @property
    def is_growing(self) -> bool:
        return self._next_untouched < self.size

    @property
    def named(self) -> int:
        return len(self._page_by_hash)

    @property
    def names(self) -> Iterable[bytes]:
        return self._page_by_hash

    def find(self, content_hash: bytes) -> int | None:
        return self._page_by_hash.get(content_hash)

    def claim(self, cached: list[int], fresh: int) -> int:
        """How many must be available for `acquire`."""
        return fresh + sum(page not in self._holders for page in cached)

    def acquire(self, cached: list[int], fresh: int) -> list[int]:
        """Hold the `cached` pages and `fresh` more."""
        for page in cached:
            holders = self._holders.get(page, 0)
            if not holders:
                del (self._idle if page in self._idle else self._leaving)[page]
            self._holders[page] = holders + 1
        return cached + [self._take() for _ in range(fresh)]

    def publish(self, page: int, content_hash: bytes, is_written: bool = True) -> None:
        """Offer a full page to later requests. If a copy has yet to fill it, `vouch` follows."""
        if content_hash not in self._page_by_hash:
            self._page_by_hash[content_hash] = page
            self._hash_by_page[page] = content_hash
            if is_written and self._ledger:
                self._ledger.write(page, content_hash)

    def vouch(self, page: int) -> None:
        """The copy into it has ended."""
        if self._ledger and (name := self._hash_by_page.get(page)):
            self._ledger.write(page, name)

    def forget(self, page: int) -> None:
        """Take away the name of a page that is held, if it has one."""
        if name := self._hash_by_page.pop(page, None):
            del self._page_by_hash[name]
            if self._ledger:
                self._ledger.erase(page)

    def touch(self, page: int) -> None:
        """Make a named page the last to be evicted."""
        if page not in self._holders:
            self._leaving.pop(page, None)
            self._idle[page] = None
            self._idle.move_to_end(page)

    def date(self, page: int) -> None:
        """So that an heir evicts it after those that were dated before."""
        if self._ledger:
            self._ledger.date(page)

    def demote(self, page: int) -> None:
        if page in self._idle:
            self._idle.move_to_end(page, last=False)

    def let_go(self, turn: int) -> tuple[int, bytes]:
        """The least recently used of the other idle pages, and its name."""
        page, _ = self._idle.popitem(last=False)
        self._leaving[page] = turn
        return page, self._hash_by_page[page]

    def is_leaving(self, page: int) -> bool:
        return page in self._leaving

    def is_untouched_since(self, page: int, turn: int) -> bool:
        return self._leaving.get(page) == turn

    def stop_growing(self) -> None:
        self.size = self._next_untouched

    def release(self, pages: list[int]) -> None:
        # Last page first, so that a prefix is evicted from its end and the rest stays of use.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._hash_by_page:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def _take(self) -> int:
        # Used pages go first: on a CPU an untouched one costs no memory yet.
        if self._blank:
            page = self._blank.pop()
        elif self._next_untouched < self.size:
            page = self._next_untouched
            self._next_untouched += 1
        else:
            page, _ = (self._leaving or self._idle).popitem(last=False)
            del self._page_by_hash[self._hash_by_page.pop(page)]
            if self._ledger:
                self._ledger.erase(page)
        self._holders[page] = 1
        return page
