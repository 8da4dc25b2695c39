"""A pool of cache pages, with the index that finds them again by content."""

from collections import OrderedDict

from inspan.scheduler.ledger import Ledger


class PagePool:
    """A page is held by sequences, idle with content worth keeping, or blank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blank: list[int] = []
        self._next_untouched = 0
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}
        self._ledger: Ledger | None = None

    def inherit(self, ledger: Ledger) -> None:
        """Before any other use: find the pages that it names, and keep it true from now on."""
        names = ledger.read()
        self._ledger, self._next_untouched = ledger, len(names)
        for page, name in reversed(list(enumerate(names))):  # a prefix's start tends to be lowest
            if name is None or name in self._page_by_hash:
                ledger.erase(page)
                self._blank.append(page)
            else:
                self.publish(page, name)
                self._idle[page] = None

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def find(self, content_hash: bytes) -> int | None:
        return self._page_by_hash.get(content_hash)

    def claim(self, cached: list[int], fresh: int) -> int:
        """How many must be available for `acquire`."""
        return fresh + sum(page in self._idle for page in cached)

    def acquire(self, cached: list[int], fresh: int) -> list[int]:
        """Hold the `cached` pages and `fresh` more."""
        for page in cached:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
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

    def touch(self, page: int) -> None:
        """Make an idle page the last to be evicted."""
        self._idle.move_to_end(page)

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
            page, _ = self._idle.popitem(last=False)
            del self._page_by_hash[self._hash_by_page.pop(page)]
            if self._ledger:
                self._ledger.erase(page)
        self._holders[page] = 1
        return page
