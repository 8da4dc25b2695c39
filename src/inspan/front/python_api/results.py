"""What `LLM` returns. Names and meanings are vLLM's."""

from collections.abc import Sequence
from dataclasses import dataclass

from inspan.core.protocol.request import FinishReason, TokenLogprobs
from inspan.front.requests.completion import Delta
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


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # None for the first token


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
