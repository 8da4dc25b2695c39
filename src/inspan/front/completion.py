"""One choice of one prompt, as its tokens arrive."""

from dataclasses import dataclass

from inspan.core.errors import RequestError
from inspan.core.request import FinishReason, Output, Request, TokenLogprobs
from inspan.front.params import SamplingParams, stop_strings
from inspan.text.detokenizer import Detokenizer
from inspan.text.stop_strings import StopStrings
from inspan.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Delta:
    """What a completion has gained since the last delta was taken."""

    index: int
    text: str
    tokens: list[int]
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    prompt_logprobs: list[TokenLogprobs] | None = None  # in the first delta; none for token 0


class Completion:
    def __init__(
        self, index: int, request: Request, params: SamplingParams, tokenizer: Tokenizer | None
    ) -> None:
        self.index = index
        self.request = request
        self.tokens: list[int] = []
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self._stop_reason: str | int | None = None
        self._structured = params.structured_outputs
        self._named_stop_tokens = frozenset(params.stop_token_ids or ())
        self._keeps_stop = params.include_stop_str_in_output
        self._detokenizer = None
        if tokenizer and params.detokenize:
            self._detokenizer = Detokenizer(tokenizer, params.skip_special_tokens, params._markers)
        stops = stop_strings(params)
        self._stops = StopStrings(stops, self._keeps_stop) if stops else None
        self._is_prompt_only = params.max_tokens == 0
        self._prompt_logprobs: list[TokenLogprobs] | None = None
        self.tokens_taken = 0
        self._new_text: list[str] = []
        self._new_logprobs: list[TokenLogprobs] = []

    def absorb(self, output: Output) -> None:
        if not self.tokens:  # a later count would be that of a resumption
            self.cached_tokens = output.cached_tokens
            self._prompt_logprobs = output.prompt_logprobs
        if self._is_prompt_only:
            self.finish_reason = "length"
            return
        for position, token in enumerate(output.tokens):
            self.tokens.append(token)
            if output.logprobs:
                self._new_logprobs.append(output.logprobs[position])
            if output.finish_reason == "stop" and position == len(output.tokens) - 1:
                self._stop_reason = token if token in self._named_stop_tokens else None
                if not self._keeps_stop:
                    break
            if self._detokenizer:
                self._add_text(self._detokenizer.push(token))
                if self.finish_reason:
                    return
        if output.finish_reason:
            self.finish_reason = output.finish_reason
            if self._detokenizer:
                self._add_text(self._detokenizer.finish())
            if self._stops:
                self._new_text.append(self._stops.finish())

    def refusal(self, reason: str) -> RequestError:
        return RequestError(reason, self._structured._param if self._structured else None)

    def take_delta(self) -> Delta:
        delta = Delta(
            self.index,
            "".join(self._new_text),
            self.tokens[self.tokens_taken :],
            None if self.request.sampling.logprobs is None else self._new_logprobs,
            self.finish_reason,
            self._stop_reason,
            self._prompt_logprobs,
        )
        self._prompt_logprobs = None
        self.tokens_taken, self._new_text, self._new_logprobs = len(self.tokens), [], []
        return delta

    def _add_text(self, text: str) -> None:
        if self._stops:
            text = self._stops.push(text, len(self.tokens) > self.request.sampling.min_tokens)
            if self._stops.matched:
                self.finish_reason, self._stop_reason = "stop", self._stops.matched
        self._new_text.append(text)
