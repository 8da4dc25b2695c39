"""A worker that keeps real contents in its pages and states, and checks all that it reads."""

import zlib
from collections import defaultdict
from dataclasses import dataclass, field

from inspan.core.protocol.pools import State, Window
from inspan.core.protocol.request import Sampling
from inspan.core.protocol.step import NAN_TOKEN, StepResult

VOCABULARY = 4  # few enough that stop tokens and equal continuations are common
FLAVOURS = 2
_NAN_ODDS = 61


def embedded(tokens, images):
    """What the model sees: an image's content in place of its tokens."""
    inputs = list(tokens)
    for image in images:
        inputs[image.start : image.stop] = [image.digest] * image.columns
    return inputs


def next_token(context, sampling):
    noise = zlib.crc32(repr((tuple(context), sampling.seed % FLAVOURS)).encode()) >> 8
    return NAN_TOKEN if noise % _NAN_ODDS == 0 else noise % VOCABULARY


@dataclass(eq=False)
class Tenant:
    """One stay of a sequence in a slot."""

    sampling: Sampling
    tokens: list[int]
    prompt_length: int
    images: list
    known: int
    received: list = field(default_factory=list)  # the starts of those whose pixels came
    position: int | None = None
    drafted: int = 0  # how many drafts held in its last row, which its state has yet to take in
    tables: dict = field(default_factory=lambda: defaultdict(dict))  # by pool and index

    @property
    def request_id(self):
        return self.sampling.seed // FLAVOURS


@dataclass
class Row:
    tenant: Tenant
    slot: int
    start: int
    pages_read: set[int]
    pages_written: set[int]


class Pages(dict):
    """By pool, page and offset. `written` lists the places that the last plan wrote to."""

    def __init__(self):
        self.written = []

    def __setitem__(self, place, content):
        self.written.append(place)
        super().__setitem__(place, content)


class Worker:
    """Knows only what plans say. A cell holds every token up to its own, as keys and values do."""

    def __init__(self, capacity, holds=None):
        """`holds` says whether a tenant's next draft is right."""
        self._holds = holds or (lambda tenant: next_token(tenant.tokens, Sampling()) > 0)
        self._capacity = capacity
        self._pages = Pages()
        self._tenants = {}

    def run(self, plan):
        self._pages.written = []
        for admission in plan.admissions:
            assert 0 <= admission.slot < self._capacity.max_num_seqs
            assert not any(image.pixels for image in admission.images)
            inputs = embedded(admission.tokens, admission.images)
            self._tenants[admission.slot] = Tenant(
                admission.sampling, inputs, admission.prompt_length, admission.images, len(inputs)
            )
        self.make_copies(plan.copies)
        for grant in plan.grants:
            for index, page in enumerate(grant.pages, grant.first):
                assert index * self._capacity.page_size < self._capacity.max_model_len
                assert 0 <= page < self._capacity.pools[grant.pool].size
                self._tenants[grant.slot].tables[grant.pool][index] = page
        rows, sampled = [], []
        for slot, start, count in zip(plan.slots, plan.starts, plan.counts, strict=True):
            tenant = self._tenants[slot]
            sent = [image for owner, image in plan.images if owner == slot]
            if start >= tenant.known:  # only an upper bound
                assert start >= tenant.position and start + count <= self._capacity.max_model_len
                rows.append(self._decode(tenant, slot, count))
                sampled.append(tenant.tokens[rows[-1].start + 1 :])
                continue
            self._see_images(tenant, sent, start, start + count)
            rows.append(self._compute(tenant, slot, start, start + count))
            sampled.append(self._sample(tenant))
        assert {slot for slot, _ in plan.images} <= set(plan.slots)
        scores = {  # a token's score is, like a cell, all that it depends on
            row: [
                rows[row].tenant.tokens[: position + 2]
                for position in range(plan.starts[row], plan.starts[row] + plan.counts[row])
                if position + 1 < rows[row].tenant.prompt_length
            ]
            for row in plan.scored_rows
        }
        assert all(scores.values())
        checked = [
            (count - 1) * (start >= row.tenant.known)
            for row, start, count in zip(rows, plan.starts, plan.counts, strict=True)
        ]
        return rows, StepResult(sampled, {}, scores, checked, matches=[3] * len(rows))

    def make_copies(self, copies):
        for copy in copies:
            content = [] if copy.source is None else self._pages[copy.pool, copy.source, 0]
            self._pages[copy.pool, copy.target, 0] = content

    def _decode(self, tenant, slot, count):
        """Drafts that do not hold leave rubbish in their places."""
        start, size = tenant.position, self._capacity.page_size
        row = Row(tenant, slot, start, set(), set())
        for index, pool in enumerate(self._capacity.pools):
            for position in (
                range(start, start + count) if not isinstance(pool.keeps, State) else ()
            ):
                self._pages[index, tenant.tables[index][position // size], position % size] = None
                row.pages_written.add((index, tenant.tables[index][position // size]))
        self._wind_states(tenant, start - tenant.drafted, start)
        for position in range(start, start + count):
            row.pages_read |= self._compute(tenant, slot, position, position + 1).pages_read
            if self._sample(tenant) == [NAN_TOKEN] or not self._holds(tenant):
                break
        self._wind_states(tenant, tenant.position, start + 1)
        tenant.drafted = tenant.position - start - 1
        return row

    def _wind_states(self, tenant, before, after):
        for index, pool in enumerate(self._capacity.pools):
            if isinstance(pool.keeps, State):
                cell = index, tenant.tables[index][0], 0
                assert self._pages[cell] == tenant.tokens[:before]
                self._pages[cell] = tenant.tokens[:after]

    def _see_images(self, tenant, sent, start, end):
        reached = [image for image in tenant.images if image.start < end and start < image.stop]
        new = [image.start for image in reached if image.start not in tenant.received]
        assert [image.start for image in sent if image.pixels] == new
        tenant.received += new
        if self._capacity.whole_image:
            assert all(start <= image.start and image.stop <= end for image in reached)

    def _compute(self, tenant, slot, start, end):
        assert start < end <= len(tenant.tokens)
        assert tenant.position in (None, start), "a position is skipped or computed twice"
        tenant.position = end
        row = Row(tenant, slot, start, set(), set())
        for index, pool in enumerate(self._capacity.pools):
            if isinstance(pool.keeps, State):
                cell = index, tenant.tables[index][0], 0
                assert self._pages[cell] == tenant.tokens[:start]
                self._pages[cell] = tenant.tokens[:end]
            else:
                window = pool.keeps.tokens if isinstance(pool.keeps, Window) else end
                self._attend(row, index, max(start + 1 - window, 0), end)
        return row

    def _attend(self, row, pool, begin, end):
        size, tokens, table = self._capacity.page_size, row.tenant.tokens, row.tenant.tables[pool]
        for position in range(row.start, end):
            self._pages[pool, table[position // size], position % size] = tokens[: position + 1]
            row.pages_written.add((pool, table[position // size]))
        for position in range(begin, end):
            page = pool, table[position // size]
            assert self._pages[(*page, position % size)] == tokens[: position + 1]
            row.pages_read.add(page)

    def _sample(self, tenant):
        if tenant.position < len(tenant.tokens):
            return []
        tenant.tokens.append(next_token(tenant.tokens, tenant.sampling))
        return tenant.tokens[-1:]
