"""Continuous batching: each step gives some sequences some number of tokens to compute."""

from collections import OrderedDict, deque

from msgspec.structs import replace

from inspan.core.errors import Cause, Fault
from inspan.core.messages import Capacity, Occupancy
from inspan.core.request import Output, Request
from inspan.core.step import NAN_TOKEN, Admission, PageGrant, StepPlan, StepResult
from inspan.scheduler.cache import Cache
from inspan.scheduler.sequence import NO_SLOT, Sequence

_NAN_FAULT = Fault(
    Cause.NAN_LOGITS.value,
    "The model's output for this request was not a number.",
    "float16 overflows in some models: try --dtype bfloat16 or float32. Else check the weights.",
)


class Scheduler:
    """Oldest request first. `plan` may run ahead of `complete`, which takes results in order.

    A sequence gives up its pages and slot only once no step in flight touches them.
    In a pipeline it waits for each token, and the steps in flight decode different sequences.
    """

    def __init__(self, capacity: Capacity, stages: int = 1, reuses_pages: bool = True) -> None:
        self.just_started: list[int] = []  # the requests that the last plan took from the queue
        self._stages = stages
        self._page_size = capacity.page_size
        self._step_tokens = capacity.max_num_batched_tokens
        self._keeps_images_whole = capacity.whole_image > 0
        self._cache = Cache(capacity, reuses_pages)
        self._windows, self._states = self._cache.windows, self._cache.states
        self._free_slots = list(reversed(range(capacity.max_num_seqs)))
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._running: dict[int, Sequence] = {}
        self._in_flight: deque[tuple[list[Sequence], list[int]]] = deque()
        self._preemptions = 0

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def requests_in_flight(self) -> list[int]:
        return sorted({sequence.request.id for rows, _ in self._in_flight for sequence in rows})

    @property
    def occupancy(self) -> Occupancy:
        return Occupancy(
            len(self._running),
            len(self._waiting),
            self._cache.pages.used,
            self._preemptions,
            self._windows.used if self._windows else 0,
            self._states.used if self._states else 0,
        )

    def newest_draws(self) -> list[tuple[int, int, int]]:
        """For each row of the last plan that samples: the row, its request, and which token."""
        return [
            (row, sequence.request.id, sequence.planned - len(sequence.request.prompt))
            for row, sequence in enumerate(self._in_flight[-1][0])
            if sequence.planned >= len(sequence.tokens)
        ]

    def add(self, request: Request, is_urgent: bool = False) -> None:
        self._waiting[request.id] = Sequence(request, self._keeps_images_whole)
        self._waiting.move_to_end(request.id, last=not is_urgent)

    def pause(self, request_id: int, is_paused: bool) -> None:
        """A paused request keeps its place, and is in no new plan."""
        (self._running.get(request_id) or self._waiting[request_id]).paused = is_paused

    def abort(self, request_id: int) -> None:
        """An unknown id is no error: the request may have ended while the abort was on its way."""
        self._waiting.pop(request_id, None)
        if sequence := self._running.get(request_id):
            self._end(sequence)

    def plan(self) -> StepPlan | None:
        """The next step, or None if nothing can run before a result or a request comes."""
        while not self._cache.extend(self._running.values()):
            if self._in_flight:
                return None  # those steps may free pages, and until they end none can be taken
            self._preempt_youngest()

        plan, self.just_started = StepPlan(), []
        rows: list[Sequence] = []
        budget = self._step_tokens
        for sequence in self._running.values() if self._stages == 1 else self._stage_share():
            if budget and sequence.planned < sequence.final_length - 1 and not sequence.paused:
                budget -= self._add_row(plan, rows, sequence, budget)
        self._admit_waiting(plan, rows, budget)
        if not rows:
            return None
        self._in_flight.append((rows, plan.counts))
        return plan

    def complete(self, result: StepResult) -> list[Output]:
        rows, counts = self._in_flight.popleft()
        outputs = []
        for row, (sequence, count, tokens) in enumerate(
            zip(rows, counts, result.tokens, strict=True)
        ):
            sequence.computed += count
            if sequence.ended:  # the step was sent before the end was known
                if not sequence.in_flight:
                    self._release(sequence)
            elif NAN_TOKEN in tokens:
                outputs.append(Output(sequence.request.id, [], fault=_NAN_FAULT))
                self._end(sequence)
            else:
                if sequence.computed % self._page_size < count:
                    self._cache.publish(sequence, sequence.computed - count)
                if self._windows:
                    self._windows.slide(sequence)
                if sequence.prompt_scores is not None:
                    sequence.prompt_scores += result.prompt_logprobs.get(row, ())
                if tokens:
                    output = self._append(sequence, tokens)
                    output.logprobs = result.logprobs.get(row)
                    outputs.append(output)
        return outputs

    def _stage_share(self) -> list[Sequence]:
        """Those whose next token is known, but few enough to leave work for the other stages."""
        known = [s for s in self._running.values() if s.planned < len(s.tokens) and not s.paused]
        return known[: -(-len(self._running) // self._stages)]

    def _preempt_youngest(self) -> None:
        request_id, sequence = self._running.popitem()
        self._release(sequence)
        sequence.preempted = True
        self._waiting[request_id] = sequence
        self._waiting.move_to_end(request_id, last=False)
        self._preemptions += 1

    def _admit_waiting(self, plan: StepPlan, rows: list[Sequence], budget: int) -> None:
        if not self._waiting or not self._free_slots:
            return
        prefilling = [s for s in self._running.values() if s.computed < len(s.request.prompt)]
        spare_slots = len(self._free_slots)
        for sequence in self._waiting.values():
            if not budget or not spare_slots:
                break
            spare_slots -= 1  # one that is passed over keeps its claim, so it cannot starve
            prefix = self._cache.find(sequence)
            if sequence.paused or self._cache.is_growing(sequence, prefix, prefilling):
                continue
            if budget < sequence.least_chunk(len(prefix.pages) * self._page_size):
                break
            if not self._cache.admit(sequence, prefix, self._free_slots[-1], plan):
                break
            self._free_slots.pop()
            plan.admissions.append(self._start(sequence))
            budget -= self._add_row(plan, rows, sequence, budget)
            prefilling.append(sequence)
            self.just_started.append(sequence.request.id)
        for request_id in self.just_started:
            self._running[request_id] = self._waiting.pop(request_id)

    def _start(self, sequence: Sequence) -> Admission:
        request, cached = sequence.request, sequence.computed
        if sequence.prompt_scores:
            del sequence.prompt_scores[cached:]
        if not sequence.preempted:  # or it would count pages that it computed itself
            sequence.cached_tokens = cached
        sequence.unsent_images = [image for image in request.images if image.stop > cached]
        outlines = [replace(image, pixels=b"") for image in request.images]
        return Admission(
            sequence.slot, list(sequence.tokens), len(request.prompt), request.sampling, outlines
        )

    def _add_row(self, plan: StepPlan, rows: list[Sequence], sequence: Sequence, most: int) -> int:
        known_ahead = len(sequence.tokens) - sequence.planned
        count = self._cache.chunk(sequence, min(known_ahead, most)) if known_ahead > 1 else 1
        if not count:
            return 0
        if self._windows:
            self._windows.grant(sequence, plan)
        if known_ahead > 1 and sequence.prompt_scores is not None:
            plan.scored_rows[len(rows)] = sequence.request.sampling.prompt_logprobs or 0
        plan.slots.append(sequence.slot)
        plan.starts.append(sequence.planned)
        plan.counts.append(count)
        if self._stages > 1:
            plan.tokens.append(sequence.tokens[sequence.planned])
        if sequence.granted < len(sequence.pages):
            new_pages = sequence.pages[sequence.granted :]
            plan.grants.append(PageGrant(sequence.slot, sequence.granted, new_pages))
            sequence.granted = len(sequence.pages)
        sequence.planned += count
        if known_ahead > 0:
            while (unsent := sequence.unsent_images) and unsent[0].start < sequence.planned:
                plan.images.append((sequence.slot, unsent.pop(0)))
            if self._states:
                self._states.save(sequence, plan)
        rows.append(sequence)
        return count

    def _append(self, sequence: Sequence, tokens: list[int]) -> Output:
        request = sequence.request
        sequence.tokens += tokens
        output = Output(request.id, tokens, sequence.cached_tokens)
        output.prompt_logprobs, sequence.prompt_scores = sequence.prompt_scores, None
        if tokens[-1] in request.sampling.stop_tokens:
            output.finish_reason = "stop"
        elif len(sequence.tokens) >= sequence.final_length:
            output.finish_reason = "length"
        if output.finish_reason:
            self._end(sequence)
        return output

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        del self._running[sequence.request.id]
        if not sequence.in_flight:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._cache.release(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.pages = NO_SLOT, []
        sequence.computed = sequence.planned = sequence.granted = 0
