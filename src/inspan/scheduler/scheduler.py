"""Continuous batching: each step gives some sequences some number of tokens to compute."""

import bisect
import itertools
import time
from collections import deque
from operator import attrgetter

from msgspec.structs import replace

from inspan.core.errors import Cause, Fault
from inspan.core.model.speculation import NO_DRAFTS, DraftCosts
from inspan.core.protocol.messages import Occupancy
from inspan.core.protocol.pools import Capacity
from inspan.core.protocol.request import Output, Request, TokenLogprobs
from inspan.core.protocol.step import NAN_TOKEN, NO_ADAPTER, Admission, StepPlan, StepResult
from inspan.scheduler.adapters import AdapterSlots
from inspan.scheduler.cache import Cache
from inspan.scheduler.drafts import Record, choose_drafts
from inspan.scheduler.ledger import Ledger
from inspan.scheduler.sequence import NO_SLOT, PromptWork, Sequence
from inspan.scheduler.tiers.tier import Clock

NAN_FAULT = Fault(
    Cause.NAN_LOGITS.value,
    "The model's output for this request was not a number.",
    "float16 overflows in some models: try --dtype bfloat16 or float32. Else check the weights.",
)
_MOST_RIVALS = 64  # prompts that compete for a full step, since each is compared with all the rest
_OLDEST_SHARE = 4  # the oldest prompt is sure of one such part of a step, so that none starves
_MOST_SPLIT = 4  # a step that ends early has at least one such part of what waits
_TURN = attrgetter("turn")


class Scheduler:
    """`plan` may run ahead of `complete`, which takes results in order.

    Requests get a slot and pages by priority, then by arrival. Every one that decodes is in every
    step, and the prompts share the rest. In a pipeline a sequence waits for each token, and the
    steps in flight decode different ones. Nothing is given up while a step in flight touches it.
    """

    def __init__(
        self,
        capacity: Capacity,
        stages: int = 1,
        reuses_pages: bool = True,
        draft_costs: DraftCosts = NO_DRAFTS,
        adapter_slots: int = 0,
        clock: Clock = time.monotonic,
    ) -> None:
        self.just_started: list[int] = []  # the requests that have their first row in the last plan
        self._stages = stages
        self._capacity = capacity
        self._cache = Cache(capacity, reuses_pages, clock)
        self.tiers = self._cache.tiers
        self.take_transfers = self._cache.take_transfers  # after every `plan`, even of None
        self._adapters = AdapterSlots(adapter_slots)
        self._free_slots = list(reversed(range(capacity.max_num_seqs)))
        self._open: dict[int, Sequence] = {}
        self._waiting: list[Sequence] = []  # by turn
        self._running: dict[int, Sequence] = {}  # those that have a slot
        self._in_flight: deque[tuple[list[Sequence], list[int]]] = deque()
        self._arrivals = 0
        self._newest: Sequence | None = None  # the choices of one prompt arrive together
        self._draft_costs = draft_costs
        self._drafts: list[tuple[int, int]] = []
        self._begun = 0
        self._preemptions = 0

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def requests_in_flight(self) -> list[int]:
        return sorted({sequence.request.id for rows, _ in self._in_flight for sequence in rows})

    @property
    def occupancy(self) -> Occupancy:
        waiting = len(self._open) - self._begun
        return Occupancy(self._begun, waiting, self._preemptions, self._cache.used)

    def inherit(self, ledgers: list[Ledger], distrusts_from: int = 0) -> None:
        """Before any request: the pages that were left on the device, the host and the disk."""
        self._cache.inherit(ledgers, distrusts_from)

    def wind_down(self) -> None:
        """Before a sleep, with no step in flight: drop every request, and save the idle pages."""
        for request_id in list(self._open):
            self.abort(request_id)
        if self.tiers:
            self.tiers.host.keep_all()

    def newest_draws(self) -> list[tuple[int, int, int]]:
        """For each row of the last plan that samples: the row, its request, and which token."""
        return [
            (row, sequence.request.id, sequence.planned - len(sequence.request.prompt))
            for row, sequence in enumerate(self._in_flight[-1][0])
            if sequence.planned >= len(sequence.tokens)
        ]

    def take_drafts(self) -> list[tuple[int, int]]:
        """For each row that has checked drafts since the last call: how many, and how many held."""
        drafts, self._drafts = self._drafts, []
        return drafts

    def add(self, request: Request) -> None:
        newest = self._newest
        work = newest.work if newest and newest.is_sibling(request) else PromptWork()
        self._arrivals += 1
        arrival = self._arrivals * (-1 if request.is_urgent else 1)
        sequence = Sequence(request, arrival, self._capacity.whole_image > 0, work)
        self._open[request.id] = self._newest = sequence
        bisect.insort(self._waiting, sequence, key=_TURN)

    def pause(self, request_id: int, is_paused: bool) -> None:
        """A paused request keeps its place, and is in no new plan."""
        self._open[request_id].paused = is_paused

    def abort(self, request_id: int) -> None:
        """An unknown id is no error: the request may have ended while the abort was on its way."""
        if sequence := self._running.get(request_id):
            self._end(sequence)
        elif sequence := self._open.pop(request_id, None):
            self._leave_queue(sequence)

    def plan(self) -> StepPlan | None:
        """The next step, or None if nothing can run before a result or a request comes."""
        self._newest = None
        while not self._cache.extend(self._running.values()):
            if self._in_flight or (self.tiers and self.tiers.host.is_loading):
                return None  # those may free pages, and until they end none can be taken
            self._preempt(max(self._running.values(), key=_TURN))
        self._admit_waiting()

        decoding, prompts = [], []
        least_ahead = int(self._stages > 1)  # a pipeline's first stage must be told the token
        for sequence in self._running.values():
            ahead = max(len(sequence.tokens) - sequence.planned, 0)
            if sequence.paused or sequence.planned >= sequence.final_length - 1:
                continue
            if ahead > 1:
                prompts.append(sequence)
            elif ahead >= least_ahead:
                decoding.append(sequence)
        budget = self._capacity.max_num_batched_tokens
        share = -(-(len(self._running) - len(prompts)) // self._stages)
        del decoding[min(share, budget) :]
        counts = dict.fromkeys(decoding, 1) | self._share_out(prompts, budget - len(decoding))
        if self._capacity.drafts and len(counts) == len(decoding):  # a prompt has no time to spare
            counts |= self._with_drafts(decoding)
        if not counts:
            return None

        plan, self.just_started = StepPlan(copies=self._cache.take_copies()), []
        for sequence, count in counts.items():
            self._add_row(plan, sequence, count)
        self._in_flight.append((list(counts), plan.counts))
        return plan

    def complete(self, result: StepResult) -> list[Output]:
        rows, counts = self._in_flight.popleft()
        self._cache.after_copying()
        outputs = []
        for row, (sequence, count, tokens) in enumerate(
            zip(rows, counts, result.tokens, strict=True)
        ):
            start = sequence.computed
            if start >= sequence.known - 1:  # it decoded, and only a draft that held counts
                sequence.planned -= count - len(tokens)
                count = len(tokens)
            sequence.computed += count
            if sequence.ended:  # the step was sent before the end was known
                if not sequence.in_flight:
                    self._release(sequence)
            elif tokens[:1] == [NAN_TOKEN]:
                outputs.append(Output(sequence.request.id, [], fault=NAN_FAULT))
                self._end(sequence)
            else:
                sequence.tokens += tokens
                self._cache.after_computing(sequence, start)
                if scores := result.prompt_logprobs.get(row):
                    sequence.work.scores[start : start + len(scores)] = scores
                if tokens and sequence.records:
                    checked, kept, last = result.checked[row], len(tokens) - 1, sequence.records[1]
                    sequence.records = last, last.after(checked, kept, result.matches[row])
                    self._drafts += [(checked, kept)] * bool(checked)
                if tokens:
                    outputs += self._outputs(sequence, tokens, result.logprobs.get(row))
                    if result.vectors:
                        outputs[-1].vectors = result.vectors[row]
        return outputs

    def _admit_waiting(self) -> None:
        """One that waits for its prefix, or for an adapter, is passed but claims a slot."""
        if not self._waiting or not self._free_slots:
            return
        if self.tiers:
            self.tiers.check_time()
        rivals = [s for s in self._running.values() if s.computed < len(s.request.prompt)]
        unplanned = sum(max(len(s.tokens) - s.planned, 0) for s in rivals)
        cache, admitted = self._cache, []
        self._adapters.begin_round()
        for sequence in itertools.islice(self._waiting, len(self._free_slots)):
            room = self._capacity.max_num_batched_tokens - unplanned
            if room <= 0 and len(rivals) >= _MOST_RIVALS and sequence.turn > rivals[-1].turn:
                break
            if sequence.paused or sequence.awaits_prefix:
                continue
            if sequence.adapter_digest and not self._adapters.has_room(sequence, self._arrivals):
                continue
            if not cache.has_room(sequence.claims):  # and later ones would take what it waits for
                break
            prefix = cache.find(sequence)
            sequence.awaited = cache.awaited(sequence, prefix, rivals)
            if sequence.awaited or cache.fetches(sequence, prefix):
                continue
            is_last = sequence is self._waiting[-1]
            if not cache.admit(sequence, prefix, self._free_slots[-1], 0 if is_last else room):
                break
            self._free_slots.pop()
            if sequence.adapter_digest:
                self._adapters.acquire(sequence)
            admitted.append(sequence)
            rivals.append(sequence)
            unplanned += len(sequence.tokens) - sequence.planned
        for sequence in admitted:
            self._leave_queue(sequence)
            self._running[sequence.request.id] = sequence

    def _share_out(self, prompts: list[Sequence], budget: int) -> dict[Sequence, int]:
        """By priority, and then to whichever is nearest to its end.

        Where no backlog keeps the device busy, a step that has ample tokens takes no further
        prompt. That costs little, and those in it get their first tokens sooner.
        """
        if not prompts:
            return {}
        oldest = prompts[0]
        kept = max(budget // _OLDEST_SHARE, oldest.least_chunk(oldest.planned))
        kept = min(kept, len(oldest.tokens) - oldest.planned)
        if kept > budget:  # an image, which will fit once fewer rows decode
            return {}
        waiting, taken = sum(len(s.tokens) - s.planned for s in prompts), 0
        ample = self._capacity.ample_tokens * (waiting <= budget)
        budget -= kept
        counts = dict.fromkeys(prompts, 0)
        for sequence in sorted(
            prompts, key=lambda s: (s.request.priority, len(s.tokens) - s.planned)
        ):
            budget += kept * (sequence is oldest)
            if most := min(len(sequence.tokens) - sequence.planned, budget):
                counts[sequence] = self._cache.chunk(sequence, most)
                budget -= counts[sequence]
                taken += counts[sequence]
            if ample and max(ample, waiting // _MOST_SPLIT) <= taken <= waiting - ample:
                budget = 0
        return {sequence: count for sequence, count in counts.items() if count}

    def _with_drafts(self, decoding: list[Sequence]) -> dict[Sequence, int]:
        """A row sees its results up to the step before last, whether or not the last has ended.

        So a request that runs alone always gets the same widths, and with them the same rounding.
        """
        room = self._capacity.decoded_tokens - len(decoding)
        records = {s: s.records[s.in_flight] for s in decoding if s.records}
        if room <= 0 or not records:
            return {}
        drafts = choose_drafts(self._draft_costs, [*records.values()], len(decoding), room)
        length = self._capacity.max_model_len
        return {
            sequence: self._cache.chunk(sequence, min(1 + count, length - sequence.planned))
            for sequence, count in zip(records, drafts, strict=True)
            if count
        }

    def _add_row(self, plan: StepPlan, sequence: Sequence, count: int) -> None:
        if not sequence.has_begun:
            plan.admissions.append(self._begin(sequence, plan))
        if sequence.lacks_scores and sequence.planned < len(sequence.tokens) - 1:
            plan.scored_rows[len(plan.slots)] = sequence.request.sampling.prompt_logprobs or 0
        plan.slots.append(sequence.slot)
        plan.starts.append(sequence.planned)
        plan.counts.append(count)
        if self._stages > 1:
            plan.tokens.append(sequence.tokens[sequence.planned])
        sequence.planned += count
        # A grammar's mask follows from the token before, so it cannot be made for a draft.
        may_draft = self._capacity.drafts and sequence.request.constraint is None
        if may_draft and not sequence.records and sequence.planned >= len(sequence.tokens):
            sequence.records = Record(sequence.planned), Record(sequence.planned)
        while (unsent := sequence.unsent_images) and unsent[0].start < sequence.planned:
            plan.images.append((sequence.slot, unsent.pop(0)))
        self._cache.after_planning(sequence, plan)

    def _begin(self, sequence: Sequence, plan: StepPlan) -> Admission:
        request, cached = sequence.request, sequence.computed
        self._begun += 1
        sequence.known = len(sequence.tokens)
        self.just_started.append(request.id)
        if not sequence.preempted:  # or it would count pages that it computed itself
            sequence.cached_tokens = cached
        sequence.unsent_images = [image for image in request.images if image.stop > cached]
        outlines = [replace(image, pixels=b"") for image in request.images]
        adapter = self._adapters.begin(sequence, plan) if request.adapter else NO_ADAPTER
        tokens, sampling = list(sequence.tokens), request.sampling
        return Admission(sequence.slot, tokens, len(request.prompt), sampling, outlines, adapter)

    def _outputs(
        self, sequence: Sequence, tokens: list[int], logprobs: list[TokenLogprobs] | None
    ) -> list[Output]:
        """`tokens` are its newest, and may go past its end."""
        request, last = sequence.request, tokens[-1]
        goes_on = len(sequence.tokens) < sequence.final_length and last != NAN_TOKEN
        if goes_on and not sequence.owes_scores and request.sampling.stop_tokens.isdisjoint(tokens):
            return [Output(request.id, tokens, sequence.cached_tokens, logprobs)]
        output = Output(request.id, [], sequence.cached_tokens)
        for length, token in enumerate(tokens, len(sequence.tokens) - len(tokens) + 1):
            if token == NAN_TOKEN:
                break
            output.tokens.append(token)
            if token in request.sampling.stop_tokens or length == sequence.final_length:
                output.finish_reason = "stop" if token in request.sampling.stop_tokens else "length"
                break
        output.logprobs = logprobs and logprobs[: len(output.tokens)]
        if sequence.owes_scores:
            output.prompt_logprobs, sequence.owes_scores = sequence.work.scores, False
        has_failed = not output.finish_reason and last == NAN_TOKEN
        if output.finish_reason or has_failed:
            self._end(sequence)
        return [output, *[Output(request.id, [], fault=NAN_FAULT)] * has_failed]

    def _leave_queue(self, sequence: Sequence) -> None:
        del self._waiting[bisect.bisect_left(self._waiting, sequence.turn, key=_TURN)]

    def _preempt(self, sequence: Sequence) -> None:
        if sequence.has_begun:
            sequence.preempted = True
            self._preemptions += 1
        self._stop(sequence)
        bisect.insort(self._waiting, sequence, key=_TURN)

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        del self._open[sequence.request.id]
        self._stop(sequence)

    def _stop(self, sequence: Sequence) -> None:
        del self._running[sequence.request.id]
        self._begun -= sequence.has_begun
        if not sequence.in_flight:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._cache.release(sequence)
        if sequence.adapter_digest:
            self._adapters.release(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.pages, sequence.records = NO_SLOT, [], None
        sequence.computed = sequence.planned = sequence.granted = 0
