"""What `LLM` returns. Names and meanings are vLLM's."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from inspan.core.protocol.request import FinishReason, TokenLogprobs
from inspan.front.python_api.lora import LoRARequest
from inspan.front.requests.completion import Completion, Delta
from inspan.text.tokenizer import Tokenizer


@dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


@dataclass
class CompletionOutput:
    """`logprobs` has, for each token, a map with that token and the likeliest ones."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """Under the names of vLLM's older releases, which are of `time.time`, and of its newer ones.

    Those that end in `_ts` are of `time.monotonic`.
    """

    arrival_time: float
    first_scheduled_time: float
    first_token_time: float
    last_token_time: float
    finished_time: float
    time_in_queue: float
    first_token_latency: float
    queued_ts: float
    scheduled_ts: float
    first_token_ts: float
    last_token_ts: float
    num_generation_tokens: int


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # None for the first token
    metrics: RequestMetrics | None = field(default=None, compare=False)
    lora_request: LoRARequest | None = None


def request_metrics(choices: Sequence[Completion]) -> RequestMetrics:
    arrived, started = choices[0].arrived, min(one.started for one in choices)
    first, last = min(one.first_token for one in choices), max(one.last_token for one in choices)
    moments, to_wall = (arrived, started, first, last), time.time() - time.monotonic()
    return RequestMetrics(
        *(arrived + to_wall, started + to_wall, first + to_wall, last + to_wall, last + to_wall),
        *(started - arrived, first - arrived),
        *moments,
        sum(len(one.tokens) for one in choices),
    )


def completion_output(index: int, whole: Delta, tokenizer: Tokenizer | None) -> CompletionOutput:
    total = logprobs = None
    if whole.logprobs is not None:
        total = sum(scores.logprob for scores in whole.logprobs)
        scored = zip(whole.tokens, whole.logprobs, strict=True)
        logprobs = [logprobs_by_token(token, scores, tokenizer) for token, scores in scored]
    return CompletionOutput(
        index, whole.text, whole.tokens, total, logprobs, whole.finish_reason, whole.stop_reason
    )


def prompt_logprobs(
    prompt: Sequence[int], scores: list[TokenLogprobs] | None, tokenizer: Tokenizer | None
) -> list[dict[int, Logprob] | None] | None:
    if scores is None:
        return None
    return [
        None,
        *(logprobs_by_token(*pair, tokenizer) for pair in zip(prompt[1:], scores, strict=True)),
    ]


def logprobs_by_token(
    chosen: int, scores: TokenLogprobs, tokenizer: Tokenizer | None
) -> dict[int, Logprob]:
    ranks = range(1, len(scores.top_tokens) + 1)
    top = zip(scores.top_tokens, scores.top_logprobs, ranks, strict=True)
    return {
        token: Logprob(logprob, rank, tokenizer.token_text(token) if tokenizer else None)
        for token, logprob, rank in [(chosen, scores.logprob, scores.rank), *top]
    }
