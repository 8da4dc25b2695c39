"""A pool of cache pages, with the index that finds them again by content."""

from collections import OrderedDict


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

    def publish(self, page: int, content_hash: bytes) -> None:
        """Offer a full, computed page to later requests."""
        if content_hash not in self._page_by_hash:
            self._page_by_hash[content_hash] = page
            self._hash_by_page[page] = content_hash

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
        self._holders[page] = 1
        return page
