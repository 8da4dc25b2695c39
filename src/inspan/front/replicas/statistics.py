"""Counts and timings of each replica's work, cheap enough to keep for every token."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

from inspan.core.protocol.tiers import TierUse
from inspan.front.requests.completion import Completion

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
    """One replica's figures. As in `usage`, a prompt counts once, however many choices it has."""

    def __init__(self) -> None:
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self.later_tokens = 0  # those that ended a gap, which may bring several
        self.drafts: Counter[tuple[int, int]] = Counter()  # by how many were checked, and kept
        self.expert_hits = self.expert_misses = 0
        self.preemptions = self.corrupted = 0
        self.endings = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        self.incidents: Counter[str] = Counter()
        self.tier_bytes: dict[str, int] = {}
        self.moved_bytes: Counter[str] = Counter()  # by the way that they went
        self.failed_bytes: Counter[str] = Counter()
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

    def note_tiers(self, use: TierUse) -> None:
        self.tier_bytes = use.held
        self.moved_bytes.update(use.moved)
        self.failed_bytes.update(use.failed)

    def note_start(self, completion: Completion, now: float) -> None:
        self.preemptions += completion.starts > 0
        completion.starts += 1
        completion.started = completion.started or now

    def note_tokens(self, completion: Completion, count: int, now: float) -> None:
        if completion.first_token:
            self.gap_seconds.add(now - completion.last_token)
            self.later_tokens += count
        else:
            completion.first_token = now
            self.first_token_seconds.add(now - completion.arrived)
            if completion.index == completion.siblings[0]:
                self.prompt_tokens += len(completion.request.prompt)
                self.cached_tokens += completion.cached_tokens
        self.output_tokens += count
        completion.last_token = now

    def note_end(self, completion: Completion, ending: str) -> None:
        self.endings[ending] += 1
        everyone = completion.generation.completions
        if not any(everyone[index].is_open for index in reversed(completion.siblings)):
            self.choices.add(len(completion.siblings))
            self.longest_outputs.add(max(len(everyone[i].tokens) for i in completion.siblings))
        if not completion.finish_reason:
            return
        first, last, made = completion.first_token, completion.last_token, len(completion.tokens)
        started = completion.started or first
        self.whole_seconds.add(last - completion.arrived)
        self.queue_seconds.add(started - completion.arrived)
        self.running_seconds.add(last - started)
        self.prefill_seconds.add(first - started)
        self.decode_seconds.add(last - first)
        if made > 1:
            self.mean_gap_seconds.add((last - first) / (made - 1))
        self.prompt_lengths.add(len(completion.request.prompt))
        self.computed_lengths.add(len(completion.request.prompt) - completion.cached_tokens)
        self.output_lengths.add(made)
        self.token_limits.add(completion.request.max_tokens)
        self.request_preemptions.add(max(0, completion.starts - 1))
