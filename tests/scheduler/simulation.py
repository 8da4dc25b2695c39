"""A scheduler joined to a mock worker, checking every step."""

from collections import deque

from msgspec.structs import replace

from inspan.core.model.speculation import NO_DRAFTS
from inspan.core.model.vision import Image
from inspan.core.protocol.request import Request, Sampling
from inspan.core.protocol.step import NAN_TOKEN
from inspan.scheduler.scheduler import Scheduler
from tests.scheduler.mock_worker import FLAVOURS, Worker, embedded, next_token


def make_image(start, length, content="cat"):
    digest, grey = f"{content} of {length}".encode(), (1, 1, 1)
    return Image(
        start=start, rows=1, columns=length, digest=digest, pixels=digest, mean=grey, spread=grey
    )


def make_request(
    request_id, prompt, max_tokens, stop_tokens=(), flavour=0, prompt_logprobs=None, **rest
):
    """Requests of one flavour sample alike. The seed also tells the worker whose row it has."""
    seed = request_id * FLAVOURS + flavour
    sampling = Sampling(
        seed=seed, stop_tokens=frozenset(stop_tokens), prompt_logprobs=prompt_logprobs
    )
    return Request(request_id, list(prompt), max_tokens, sampling, **rest)


def renumbered(request, request_id):
    """Another choice of the same prompt."""
    seed = request_id * FLAVOURS + request.sampling.seed % FLAVOURS
    return replace(request, id=request_id, sampling=replace(request.sampling, seed=seed))


def undisturbed(request):
    """The tokens and the ending of a request that runs with no cache and no company."""
    tokens = []
    while len(tokens) < request.max_tokens:
        token = next_token(embedded(request.prompt, request.images) + tokens, request.sampling)
        if token == NAN_TOKEN:
            return tokens, "nan-logits"
        tokens.append(token)
        if token in request.sampling.stop_tokens:
            return tokens, "stop"
    return tokens, "length"


class Simulation:
    def __init__(self, capacity, depth=2, stages=1, draft_costs=NO_DRAFTS, holds=None):
        self.now = 0.0
        self.scheduler = Scheduler(
            capacity, stages, draft_costs=draft_costs, clock=lambda: self.now
        )
        self._stages = stages
        self.plans = []
        self.tokens = {}
        self.endings = {}
        self.cached_tokens = {}
        self._capacity = capacity
        self._depth = depth
        self._worker = Worker(capacity, holds)
        self._requests = {}
        self._first_starts = {}
        self._in_flight = deque()
        self._written = []  # by each plan

    @property
    def is_busy(self):
        return bool(self._in_flight)

    def add(self, request):
        self._requests[request.id] = request
        self.tokens[request.id] = []
        self.scheduler.add(request)

    def abort(self, request_id):
        if request_id in self._requests:
            self.endings.setdefault(request_id, "aborted")
        self.scheduler.abort(request_id)

    def take_over(self, killed):
        """Its pages, with rubbish wherever a step in flight wrote, and its open requests."""
        pages = self._worker._pages = killed._worker._pages
        for places in killed._written[len(killed.plans) - len(killed._in_flight) :]:
            pages.update(dict.fromkeys(places, "rubbish"))
        for request_id in sorted(killed._open):
            request, made = killed._requests[request_id], killed.tokens[request_id]
            left = request.max_tokens - len(made)
            self.add(replace(request, prompt=request.prompt + made, max_tokens=left))

    def launch(self):
        """Fill the pipeline, as the engine does."""
        while len(self._in_flight) < self._depth and (plan := self.scheduler.plan()):
            assert 0 < sum(plan.counts) <= self._capacity.max_num_batched_tokens, plan
            rows, result = self._worker.run(plan)
            self._check_rows(rows)
            if self._stages == 1:
                self._check_that_all_decode(plan)
            else:
                assert plan.tokens == [self._known(row)[row.start] for row in rows]
            self._in_flight.append((rows, result))
            self.plans.append(plan)
            self._written.append(self._worker._pages.written)
        assert self.scheduler.steps_in_flight == len(self._in_flight)
        assert self.is_busy or not self._open, "the engine would sleep on an open request"
        occupancy = self.scheduler.occupancy
        assert occupancy.running + occupancy.waiting == len(self._open)

    def collect(self):
        if not self._in_flight:
            return
        for output in self.scheduler.complete(self._in_flight.popleft()[1]):
            request_id = output.request_id
            assert request_id in self._open
            request, is_first = self._requests[request_id], not self.tokens[request_id]
            if request.sampling.prompt_logprobs is not None and is_first and not output.fault:
                ends = range(2, len(request.prompt) + 1)
                inputs = embedded(request.prompt, request.images)
                assert output.prompt_logprobs == [inputs[:end] for end in ends]
            else:
                assert output.prompt_logprobs is None
            self.tokens[request_id] += output.tokens
            if output.fault:
                self.endings[request_id] = output.fault.cause
                continue
            self.cached_tokens[request_id] = output.cached_tokens
            assert output.cached_tokens == self._first_starts[request_id]
            if output.finish_reason:
                self.endings[request_id] = output.finish_reason

    def drain(self):
        """Run until idle, then check every request's tokens and that no page is still held."""
        # Far more than it takes: each request recomputed token by token for each of its tokens.
        for _ in range((len(self._open) + 3) * self._capacity.max_model_len**2):
            self.launch()
            if not self.is_busy:
                break
            self.collect()
        assert not self._open and not self._in_flight
        assert not any(self.scheduler.occupancy.used)
        for request_id, request in self._requests.items():
            expected, ending = undisturbed(request)
            tokens = self.tokens[request_id]
            if self.endings[request_id] == "aborted":
                assert tokens == expected[: len(tokens)]
            else:
                assert (tokens, self.endings[request_id]) == (expected, ending)

    @property
    def _open(self):
        return self._requests.keys() - self.endings.keys()

    def _known(self, row):
        """The tokens that have reached the engine, which are all that a first stage can get."""
        return self._requests[row.tenant.request_id].prompt + self.tokens[row.tenant.request_id]

    def _check_that_all_decode(self, plan):
        """Each that could is in the step, and before any prompt, unless decoding alone fills it."""
        if len(plan.counts) == self._capacity.max_num_batched_tokens:
            return
        decoding = []
        for request_id, sequence in self.scheduler._running.items():
            row = plan.slots.index(sequence.slot) if sequence.slot in plan.slots else None
            start, request = sequence.planned if row is None else plan.starts[row], sequence.request
            known = len(request.prompt) + len(self.tokens[request_id])
            if known - 1 <= start < len(request.prompt) + request.max_tokens - 1:
                decoding.append(row)
        assert decoding == list(range(len(decoding)))

    def _check_rows(self, rows):
        assert len({row.slot for row in rows}) == len(rows)
        unfinished = rows + [row for earlier, _ in self._in_flight for row in earlier]
        for row in rows:
            request = self._requests[row.tenant.request_id]
            assert request.id in self._open
            assert row.start < len(request.prompt) + request.max_tokens - 1
            self._first_starts.setdefault(request.id, row.start)
            for other in unfinished:
                if other.tenant is not row.tenant:
                    assert row.slot != other.slot
                    assert not row.pages_written & other.pages_read
                    assert not row.pages_read & other.pages_written
