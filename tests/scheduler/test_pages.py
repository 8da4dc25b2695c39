from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from inspan.scheduler.pages import PagePool

SIZE = 5
HASHES = [bytes([number]) for number in range(6)]


class PoolAgainstALedger(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool = PagePool(SIZE)
        self.holdings = []
        self.contents = {}

    @property
    def held(self):
        return {page for holding in self.holdings for page in holding}

    @rule(wanted=st.lists(st.sampled_from(HASHES), unique=True), fresh=st.integers(0, 3))
    def acquire(self, wanted, fresh):
        cached = [page for page in map(self.pool.find, wanted) if page is not None]
        taken = self.held | set(cached)
        has_room = self.pool.claim(cached, fresh) <= self.pool.available
        assert has_room == (len(taken) + fresh <= SIZE)
        if not has_room:
            return
        pages = self.pool.acquire(cached, fresh)
        new = set(pages[len(cached) :])
        assert pages[: len(cached)] == cached
        assert len(new) == fresh and new <= set(range(SIZE)) - taken
        worthless = SIZE - len(taken | self.contents.keys())
        assert len(new & self.contents.keys()) == max(0, fresh - worthless)
        self.contents = {page: held for page, held in self.contents.items() if page not in new}
        self.holdings.append(pages)

    @precondition(lambda self: self.held - self.contents.keys())
    @rule(data=st.data(), content=st.sampled_from(HASHES))
    def publish(self, data, content):
        page = data.draw(st.sampled_from(sorted(self.held - self.contents.keys())))
        self.pool.publish(page, content)
        if content not in self.contents.values():
            self.contents[page] = content

    @precondition(lambda self: self.holdings)
    @rule(data=st.data())
    def release(self, data):
        self.pool.release(self.holdings.pop(data.draw(st.integers(0, len(self.holdings) - 1))))

    @invariant()
    def counts_and_index_match(self):
        assert (self.pool.used, self.pool.available) == (len(self.held), SIZE - len(self.held))
        pages = {content: page for page, content in self.contents.items()}
        assert [self.pool.find(content) for content in HASHES] == list(map(pages.get, HASHES))


TestPool = PoolAgainstALedger.TestCase
TestPool.settings = settings(max_examples=60, derandomize=True, database=None, deadline=None)


def test_the_oldest_prefix_is_evicted_first_and_from_its_end():
    pool = PagePool(4)
    for contents in ([b"a", b"ab"], [b"x", b"xy"]):
        pages = pool.acquire([], fresh=2)
        for page, content in zip(pages, contents, strict=True):
            pool.publish(page, content)
        pool.release(pages)
    pool.acquire([], fresh=1)
    assert [c for c in (b"a", b"ab", b"x", b"xy") if pool.find(c) is None] == [b"ab"]


def test_a_used_page_is_taken_before_an_untouched_one():
    pool = PagePool(100)
    first = pool.acquire([], fresh=3)
    pool.release(first)
    assert sorted(pool.acquire([], fresh=3)) == first
