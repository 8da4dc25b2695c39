"""From a prompt and its SamplingParams to the engine's requests, or to a clear refusal."""

import itertools
import operator
import random
from collections.abc import Iterable
from typing import TypeVar

import msgspec

from inspan.core.errors import RequestError
from inspan.core.request import Request, Sampling
from inspan.core.settings import Settings
from inspan.front.params import SamplingParams, check_limits, check_logprobs, check_params
from inspan.front.prompts import ContextExceeded, Job
from inspan.front.served_model import ServedModel
from inspan.front.structured import constraint_of

_GREEDY_BELOW = 1e-5
_MAX_BIAS = 100.0
_Number = TypeVar("_Number", int, float)


class Admitter:
    def __init__(self, model: ServedModel, settings: Settings) -> None:
        self._limits = settings.request_limits
        self._settings = settings
        self._model = model
        self._seeds = random.Random(settings.seed)
        self._ids = itertools.count()
        eos_tokens = {*model.defaults.eos_tokens, model.tokenizer and model.tokenizer.eos_token}
        self._eos_tokens = frozenset(
            t for t in eos_tokens if isinstance(t, int) and 0 <= t < model.spec.vocab_size
        )

    def probe(self) -> Request:
        """The least work that makes a token. It draws no seed, so it changes no later text."""
        return Request(next(self._ids), [0], 1, Sampling())

    def admit(self, job: Job, max_length: int) -> list[Request]:
        """One request for each of the `n` choices of each prompt."""
        params = job.params
        check_params(params)  # again, since they are mutable
        check_limits(params, self._limits)
        if job.priority and self._settings.scheduling_policy == "fcfs":
            message = "`priority` must be 0 with --scheduling-policy fcfs. Leave either out."
            raise RequestError(message, "priority")
        if params.stop:
            self._model.require_tokenizer("stop")
        constraint = None
        if structured := params.structured_outputs:
            self._model.require_tokenizer(structured._param)
            constraint = constraint_of(structured)
        sampling = self._sampling(params)
        requests: list[Request] = []
        for prompt in job.prompts:
            tokens = self._checked_tokens(prompt.tokens, "prompt")
            if not tokens:
                raise RequestError("The prompt is empty. Give it at least one token.", "prompt")
            max_tokens = self._max_tokens(len(tokens), params, max_length)
            seed = self._seeds.getrandbits(64) if params.seed in (None, -1) else params.seed
            requests += (
                Request(
                    next(self._ids),
                    tokens,
                    max_tokens,
                    msgspec.structs.replace(sampling, seed=(int(seed or 0) + choice) % 2**64),
                    constraint=constraint,
                    images=prompt.images,
                    cache_salt=job.cache_salt,
                    priority=job.priority,
                )
                for choice in range(params.n)
            )
        return requests

    def _max_tokens(self, prompt_length: int, params: SamplingParams, max_length: int) -> int:
        room = max_length - prompt_length
        if room < max(1, params.min_tokens):
            raise ContextExceeded(
                f"This model's maximum context length is {max_length} tokens, and the "
                f"prompt has {prompt_length}, which leaves no room for "
                f"{max(1, params.min_tokens)} more. Shorten the prompt.",
                "prompt",
            )
        if params.max_tokens == 0:
            return 1  # the step that ends a prompt always samples, and Completion drops that token
        wanted = params.max_tokens or self._model.defaults.max_new_tokens or room
        return int(min(max(wanted, params.min_tokens), room))

    def _sampling(self, params: SamplingParams) -> Sampling:
        defaults = self._model.defaults
        temperature = _or_default(params.temperature, defaults.temperature)
        stop_tokens = frozenset(self._checked_tokens(params.stop_token_ids or (), "stop_token_ids"))
        if not params.ignore_eos:
            stop_tokens |= self._eos_tokens
        name = "allowed_token_ids"
        allowed = frozenset(self._checked_tokens(params.allowed_token_ids or (), name))
        if allowed and params.min_tokens and allowed <= stop_tokens:
            raise RequestError(f"`{name}` has only stop tokens, which `min_tokens` forbids.", name)
        if params.min_tokens and len(stop_tokens) == self._model.spec.vocab_size:
            message = "`stop_token_ids` has every token, and `min_tokens` forbids them all."
            raise RequestError(f"{message} Leave one of the two out.", "stop_token_ids")
        bias = params.logit_bias or {}
        amounts = (float(max(-_MAX_BIAS, min(amount, _MAX_BIAS))) for amount in bias.values())
        vocab_size = self._model.spec.vocab_size
        top_p = float(_or_default(params.top_p, defaults.top_p))
        return Sampling(
            temperature=float(temperature) if temperature >= _GREEDY_BELOW and top_p else 0.0,
            top_k=max(0, min(int(_or_default(params.top_k, defaults.top_k)), vocab_size)),
            top_p=top_p or 1.0,  # 0 keeps only the likeliest token, which is to be greedy
            min_p=float(_or_default(params.min_p, defaults.min_p)),
            repetition_penalty=float(
                _or_default(params.repetition_penalty, defaults.repetition_penalty)
            ),
            frequency_penalty=float(params.frequency_penalty),
            presence_penalty=float(params.presence_penalty),
            logit_bias=dict(zip(self._checked_tokens(bias, "logit_bias"), amounts, strict=True)),
            min_tokens=int(params.min_tokens),
            stop_tokens=stop_tokens,
            allowed_tokens=allowed,
            logprobs=self._top_count(params.logprobs, "logprobs"),
            prompt_logprobs=self._top_count(params.prompt_logprobs, "prompt_logprobs"),
        )

    def _top_count(self, wanted: int | None, param: str) -> int | None:
        check_logprobs(wanted, self._settings.max_logprobs, param)
        return None if wanted is None else min(int(wanted), self._model.spec.vocab_size)

    def _checked_tokens(self, values: Iterable[int], param: str) -> list[int]:
        try:
            tokens = list(map(operator.index, values))
        except TypeError:
            raise RequestError(f"The token ids of `{param}` must be integers.", param) from None
        vocab_size = self._model.spec.vocab_size
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < vocab_size:
                raise RequestError(
                    f"`{param}` has the token id {token}. The model's are 0 to {vocab_size - 1}.",
                    param,
                )
        return tokens


def _or_default(value: _Number | None, default: _Number) -> _Number:
    return default if value is None else value
