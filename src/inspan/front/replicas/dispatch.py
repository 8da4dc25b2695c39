"""Which replica has each open request, and where it goes when that one breaks down.

`recovery.decide` gives the strikes. A replica takes a suspect on trial, and takes nothing else
until that has made progress. One with a guilty request's strikes waits for an empty replica.
While the model drains or sleeps, new requests are deferred: they are open, and go to no replica.
"""

import contextlib
import itertools
import random
import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from inspan.core.errors import Cause, InspanError, RequestError
from inspan.core.protocol.messages import Report
from inspan.core.protocol.pools import Capacity
from inspan.core.protocol.request import Request
from inspan.front.replicas.recovery import GUILTY_STRIKES, SUSPECT_STRIKES
from inspan.front.replicas.replica import Recovery, Replica
from inspan.front.replicas.statistics import Tally
from inspan.front.requests.admission import CheckedJob
from inspan.front.requests.completion import Completion, Generation
from inspan.front.requests.params import SamplingParams
from inspan.text.tokenizer import Tokenizer

_BLOCK_TOKENS = 32
_PROGRESS_TOKENS = 2  # the first comes with the prompt, so only the second shows that it decodes
_TOKENS_AN_OPEN_REQUEST = 64  # cached tokens that make up for one more request on a replica


@dataclass(eq=False)
class _Lane:
    """A replica that is ready."""

    replica: Replica
    capacity: Capacity
    prefixes: "PrefixMemory"
    held: set[int] = field(default_factory=set)
    on_trial: Completion | None = None


class Dispatcher:
    def __init__(self, seed: int | None = None) -> None:
        self.ids = itertools.count()
        self.tallies: defaultdict[int, Tally] = defaultdict(Tally)  # by the replica's index
        self.defers = False
        self.deferred: dict[int, float] = {}  # since when, oldest first
        self._seeds = random.Random(seed)
        self._open: dict[int, Completion] = {}
        self._unplaced: dict[int, Completion] = {}
        self._lanes: dict[int, _Lane] = {}

    def __len__(self) -> int:
        return len(self._open)

    @contextlib.contextmanager
    def generate(
        self, jobs: Sequence[CheckedJob], tokenizer: Tokenizer | None, streams: bool
    ) -> Iterator[Generation]:
        """Starts each choice of each prompt. Leaving the block aborts whatever has not ended."""
        generation = Generation(streams)
        for job, requests in jobs:
            for request in requests:
                generation.add(self._choices(request, job.params), job, tokenizer)
        for completion in generation.completions:
            self._open[completion.request.id] = completion
            if self.defers:
                self.deferred[completion.request.id] = time.monotonic()
            else:
                self._unplaced[completion.request.id] = completion
        self._place()
        try:
            yield generation
        finally:
            self._abort(generation)

    def adapters_in_use(self) -> set[tuple[bytes, bool]]:
        """Each digest, with whether a request for it has begun."""
        adapters = ((one.request.adapter, bool(one.started)) for one in self._open.values())
        return {(adapter.digest, has_begun) for adapter, has_begun in adapters if adapter}

    def fail_all(self, error: InspanError) -> None:
        for completion in list(self._open.values()):
            self._fail(completion, error)

    def defer_unplaced(self) -> None:
        """Those that the last replica has left."""
        self.deferred |= dict.fromkeys(self._unplaced, time.monotonic())
        self._unplaced = {}

    def stop_deferring(self) -> None:
        self._unplaced |= {request_id: self._open[request_id] for request_id in self.deferred}
        self.defers, self.deferred = False, {}
        self._place()

    def fail_deferred(self, until: float, error: InspanError) -> None:
        """Those that were deferred no later than `until`."""
        overdue = itertools.takewhile(lambda item: item[1] <= until, self.deferred.items())
        for request_id, _ in list(overdue):
            self._fail(self._open[request_id], error)

    def deliver(self, replica: Replica, report: Report) -> None:
        now, tally, stopped_by_text = time.monotonic(), self.tallies[replica.index], []
        for count in report.step_tokens:
            tally.step_tokens.add(count)
        tally.drafts.update(report.drafts)
        if report.tiers:
            tally.note_tiers(report.tiers)
        if report.expert_lookups:
            tally.expert_hits += report.expert_lookups[0]
            tally.expert_misses += report.expert_lookups[1]
        for started in filter(None, map(self._open.get, report.started)):
            tally.note_start(started, now)
        for output in report.outputs:
            completion = self._open.get(output.request_id)
            if completion is None:
                continue
            if output.refusal:
                self._fail(completion, completion.refusal(output.refusal))
            elif output.fault:
                tally.corrupted += output.fault.cause == Cause.NAN_LOGITS
                self._fail(completion, output.fault.error())
                replica.note_ended_request()
            elif not (output.tokens or output.finish_reason):
                completion.generation.note_compiled(completion)
            else:
                had = len(completion.tokens)
                cut = completion.meter.cut(output) if completion.meter else None
                output = cut or output
                completion.absorb(output)
                tally.note_tokens(completion, len(completion.tokens) - had, now)
                completion.generation.note_change(completion)
                if completion.finish_reason:
                    self._close(completion, completion.finish_reason)
                    replica.note_ended_request()
                    if not output.finish_reason:
                        stopped_by_text.append(output.request_id)
                elif cut:
                    stopped_by_text.append(output.request_id)
                    self._submit_again(completion)
                elif completion.strikes and len(completion.tokens) >= completion.cleared_at:
                    completion.strikes = 0
                    self._end_trial(completion)
        if stopped_by_text:
            replica.abort(stopped_by_text)
        self._place()

    def open_lane(self, replica: Replica, capacity: Capacity) -> None:
        prefixes = PrefixMemory(capacity.pages * capacity.page_size)
        self._lanes[replica.index] = _Lane(replica, capacity, prefixes)
        self._place()

    def strikes_on(self, replica: Replica) -> dict[int, int]:
        held = lane.held if (lane := self._lanes.get(replica.index)) else ()
        return {request_id: self._open[request_id].strikes for request_id in held}

    def close_lane(self, replica: Replica, recovery: Recovery | None = None) -> None:
        """Its requests go on elsewhere, or here once it is ready again, from their tokens."""
        lane = self._lanes.pop(replica.index, None)
        for request_id in lane.held if lane else ():
            self._unplaced[request_id] = self._open[request_id]
        if recovery is None:  # it will not come back empty, and the others may never be
            for completion in self._unplaced.values():
                completion.strikes = min(completion.strikes, SUSPECT_STRIKES)
        else:
            for request_id in recovery.decision.suspects:
                self._strike(request_id, recovery)
        worst_first = sorted(self._unplaced.items(), key=lambda item: (-item[1].strikes, item[0]))
        self._unplaced = dict(worst_first)
        self._place()

    def _submit_again(self, completion: Completion) -> None:
        """From its tokens. A new id keeps out those that the engine has made past them."""
        self._end_trial(completion)
        self._lanes[completion.replica].held.remove(completion.request.id)
        del self._open[completion.request.id]
        completion.request = request = replace(
            completion.request, id=next(self.ids), is_urgent=True
        )
        completion.starts -= 1  # or it would count as preempted
        self._open[request.id] = self._unplaced[request.id] = completion

    def _strike(self, request_id: int, recovery: Recovery) -> None:
        completion, incident = self._open[request_id], recovery.incident
        completion.strikes += 1
        completion.cleared_at = len(completion.tokens) + _PROGRESS_TOKENS
        if request_id == recovery.decision.culprit:
            seen = f"This request was running in {completion.strikes} breakdowns in a row, "
            seen += f"the last of them [{incident.cause}] {incident.seen}"
            fix = "Report it as a bug, with the request and the incident file."
            self._fail(completion, InspanError(Cause.REQUEST_FAILED, seen, fix))

    def _choices(self, request: Request, params: SamplingParams) -> list[Request]:
        seed = (
            self._seeds.getrandbits(64) if params.seed is None or params.seed == -1 else params.seed
        )
        samplings = (replace(request.sampling, seed=(seed + i) % 2**64) for i in range(params.n))
        return [replace(request, id=next(self.ids), sampling=sampling) for sampling in samplings]

    def _abort(self, generation: Generation) -> None:
        aborted = defaultdict(list)
        for completion in generation.completions:
            ending = "error" if generation.has_failed else "abort"
            if completion.is_open and (lane := self._close(completion, ending)):
                aborted[lane].append(completion.request.id)
        for lane, ids in aborted.items():
            lane.replica.abort(ids)
        self._place()

    def _fail(self, completion: Completion, error: InspanError | RequestError) -> None:
        completion.generation.fail(error)
        self._close(completion, "error")

    def _close(self, completion: Completion, ending: str) -> _Lane | None:
        completion.is_open = False
        del self._open[completion.request.id]
        self.tallies[completion.replica].note_end(completion, ending)
        del completion.generation  # or the cycle would keep a large reply until a collection
        if self.deferred.pop(completion.request.id, None) is not None:
            return None
        if self._unplaced.pop(completion.request.id, None):
            return None
        self._end_trial(completion)
        lane = self._lanes[completion.replica]
        lane.held.remove(completion.request.id)
        return lane

    def _end_trial(self, completion: Completion) -> None:
        if (lane := self._lanes[completion.replica]).on_trial is completion:
            lane.on_trial = None

    def _place(self) -> None:
        batches: defaultdict[_Lane, list[Request]] = defaultdict(list)
        for request_id in list(self._unplaced) if self._free_lanes() else ():
            lanes = self._free_lanes()
            if not lanes:
                break
            completion = self._unplaced[request_id]
            if completion.strikes >= GUILTY_STRIKES:
                lanes = [lane for lane in lanes if not lane.held]
                if not lanes:
                    continue
            request, made = completion.request, completion.tokens
            # A restart can shorten the context, and a chat with no limit asks for all of it.
            room = max(lane.capacity.max_model_len for lane in lanes) - request.context
            if room <= len(made):
                self._fail(completion, _no_longer_fits(request.context + len(made)))
                continue
            del self._unplaced[request_id]
            if made or room < request.max_tokens:
                request = replace(
                    request, output=list(made), max_tokens=min(request.max_tokens, room)
                )
            length = request.context + request.max_tokens
            lanes = [lane for lane in lanes if lane.capacity.max_model_len >= length]
            lane = _best_lane(lanes, request)
            completion.replica = lane.replica.index
            lane.held.add(request_id)
            if completion.strikes >= SUSPECT_STRIKES:
                lane.on_trial = completion
            batches[lane].append(request)
        for lane, requests in batches.items():
            lane.replica.submit(requests)

    def _free_lanes(self) -> list[_Lane]:
        return [lane for lane in self._lanes.values() if lane.on_trial is None]


def _best_lane(lanes: list[_Lane], request: Request) -> _Lane:
    if len(lanes) == 1:
        return lanes[0]
    hashes = block_hashes(request)

    def cost(lane: _Lane) -> int:
        return len(lane.held) * _TOKENS_AN_OPEN_REQUEST - lane.prefixes.cached_tokens(hashes)

    best = min(lanes, key=cost)
    best.prefixes.remember(hashes)
    return best


def _no_longer_fits(length: int) -> InspanError:
    return InspanError(
        Cause.KV_CACHE_TOO_SMALL,
        f"Since a restart, the cache is too small for this request's {length:,} tokens.",
        "Shorten the prompt, or free the device's memory and start the server again.",
    )


def block_hashes(request: Request) -> list[int]:
    """Each names all tokens up to its block's end. A collision only picks a worse replica."""
    tokens = list(request.prompt)
    for image in request.images:  # whose tokens are the same whatever it shows
        tokens[image.start] = hash(image.digest)
    hashes = [hash((request.cache_salt, request.adapter))]
    for end in range(_BLOCK_TOKENS, len(tokens) + 1, _BLOCK_TOKENS):
        hashes.append(hash((hashes[-1], *tokens[end - _BLOCK_TOKENS : end])))
    return hashes[1:]


class PrefixMemory:
    """A guess at which prompt prefixes a replica still has in its cache."""

    def __init__(self, cache_tokens: int) -> None:
        self._most = cache_tokens // _BLOCK_TOKENS
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def cached_tokens(self, hashes: list[int]) -> int:
        missing = (index for index, block in enumerate(hashes) if block not in self._blocks)
        return next(missing, len(hashes)) * _BLOCK_TOKENS

    def remember(self, hashes: list[int]) -> None:
        for block in reversed(hashes):  # as in the cache, a prefix is forgotten from its end
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._most:
            self._blocks.popitem(last=False)
