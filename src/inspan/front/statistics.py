"""Counts and timings of each replica's work, cheap enough to keep for every token."""

import itertools
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from inspan.core.errors import Cause
from inspan.core.messages import Report
from inspan.front.completion import Completion

# vLLM's bounds, so that its dashboards' quantiles have the same resolution.
_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5)
_FIRST_TOKEN_SECONDS = (*_FIRST_TOKEN, 10, 20, 40, 80, 160, 640, 2560)
_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20)
_TOKEN_SECONDS = (0.001, 0.0025, 0.005, *_TOKEN, 40, 80)  # and finer, for fast small models
_REQUEST = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960)
_REQUEST_SECONDS = (*_REQUEST, 1920, 7680)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_STEP_TOKENS = (1, *(2**power for power in range(3, 15)))
_FEW = (1, 2, 5, 10, 20)


class Histogram:
    """Prometheus's own takes a lock and walks the buckets for each value."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = [float(bound) for bound in bounds]
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class Tally:
    """One replica's figures since the server started."""

    def __init__(self) -> None:
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self.preemptions = self.corrupted = 0
        self.endings = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        self.incidents: Counter[str] = Counter()
        self.first_token_seconds = Histogram(_FIRST_TOKEN_SECONDS)
        self.gap_seconds = Histogram(_TOKEN_SECONDS)
        self.mean_gap_seconds = Histogram(_TOKEN_SECONDS)
        self.whole_seconds = Histogram(_REQUEST_SECONDS)
        self.queue_seconds = Histogram(_REQUEST_SECONDS)
        self.running_seconds = Histogram(_REQUEST_SECONDS)
        self.prefill_seconds = Histogram(_REQUEST_SECONDS)
        self.decode_seconds = Histogram(_REQUEST_SECONDS)
        self.prompt_lengths = Histogram(_TOKENS)
        self.computed_lengths = Histogram(_TOKENS)
        self.output_lengths = Histogram(_TOKENS)
        self.longest_outputs = Histogram(_TOKENS)
        self.token_limits = Histogram(_TOKENS)
        self.step_tokens = Histogram(_STEP_TOKENS)
        self.choices = Histogram(_FEW)
        self.request_preemptions = Histogram((0, *_FEW))


@dataclass(slots=True)
class _Siblings:
    """The choices of one prompt."""

    completions: list[Completion]
    unfinished: int


@dataclass(slots=True)
class _Timeline:
    completion: Completion
    siblings: _Siblings
    arrived: float
    replica: int = 0
    starts: int = 0
    started: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0
    tokens: int = 0


class Statistics:
    """Tokens are counted as `usage` counts them: a prompt once, however many choices it has."""

    def __init__(self) -> None:
        self.tallies: defaultdict[int, Tally] = defaultdict(Tally)
        self._open: dict[int, _Timeline] = {}

    def note_arrival(self, completions: Iterable[Completion]) -> None:
        now = time.monotonic()
        for _, group in itertools.groupby(completions, lambda one: id(one.request.prompt)):
            choices = list(group)
            siblings = _Siblings(choices, len(choices))
            self._open.update((one.request.id, _Timeline(one, siblings, now)) for one in choices)

    def note_report(self, replica: int, report: Report) -> None:
        """Called once the completions have taken in the report's outputs."""
        now, tally = time.monotonic(), self.tallies[replica]
        for request_id in report.started:
            if timeline := self._open.get(request_id):
                tally.preemptions += timeline.starts > 0
                timeline.starts += 1
                timeline.replica, timeline.started = replica, timeline.started or now
        for count in report.step_tokens:
            tally.step_tokens.add(count)
        for output in report.outputs:
            timeline = self._open.get(output.request_id)
            if timeline is None:
                continue
            if not (output.tokens or output.finish_reason):
                tally.corrupted += bool(output.fault and output.fault.cause == Cause.NAN_LOGITS)
                continue
            completion = timeline.completion
            if timeline.first_token:
                tally.gap_seconds.add(now - timeline.last_token)
            else:
                _note_first_token(tally, timeline, now)
            # A report may hold two steps, and a stop string may have cut the last tokens off.
            unseen = len(completion.tokens) - timeline.tokens
            made = min(len(output.tokens), unseen)
            tally.output_tokens += made
            timeline.tokens += made
            timeline.last_token = now
            if completion.finish_reason and made == unseen:
                self._end(output.request_id, completion.finish_reason)

    def note_departure(self, completions: Iterable[Completion], has_failed: bool) -> None:
        for completion in completions:
            if completion.request.id in self._open:
                self._end(completion.request.id, "error" if has_failed else "abort")

    def _end(self, request_id: int, reason: str) -> None:
        timeline = self._open.pop(request_id)
        tally, siblings = self.tallies[timeline.replica], timeline.siblings
        tally.endings[reason] += 1
        if timeline.completion.finish_reason:
            _note_finish(tally, timeline)
        siblings.unfinished -= 1
        if not siblings.unfinished:
            tally.choices.add(len(siblings.completions))
            tally.longest_outputs.add(max(len(one.tokens) for one in siblings.completions))


def _note_first_token(tally: Tally, timeline: _Timeline, now: float) -> None:
    completion = timeline.completion
    timeline.first_token = now
    tally.first_token_seconds.add(now - timeline.arrived)
    if completion is timeline.siblings.completions[0]:
        tally.prompt_tokens += len(completion.request.prompt)
        tally.cached_tokens += completion.cached_tokens


def _note_finish(tally: Tally, timeline: _Timeline) -> None:
    completion, ended = timeline.completion, timeline.last_token
    started = timeline.started or timeline.first_token
    tally.whole_seconds.add(ended - timeline.arrived)
    tally.queue_seconds.add(started - timeline.arrived)
    tally.running_seconds.add(ended - started)
    tally.prefill_seconds.add(timeline.first_token - started)
    tally.decode_seconds.add(ended - timeline.first_token)
    if timeline.tokens > 1:
        tally.mean_gap_seconds.add((ended - timeline.first_token) / (timeline.tokens - 1))
    tally.prompt_lengths.add(len(completion.request.prompt))
    tally.computed_lengths.add(len(completion.request.prompt) - completion.cached_tokens)
    tally.output_lengths.add(timeline.tokens)
    tally.token_limits.add(completion.request.max_tokens)
    tally.request_preemptions.add(max(0, timeline.starts - 1))
