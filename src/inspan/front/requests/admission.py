"""From a job to the engine's requests, or to a clear refusal."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from inspan.core.errors import RequestError
from inspan.core.limits import Limits, which_limit
from inspan.core.protocol.request import LONGEST_BAD_WORD, Request, Sampling
from inspan.core.settings import Settings
from inspan.front.model.served_model import ServedModel
from inspan.front.requests.params import SamplingParams, size_of, stop_strings
from inspan.front.requests.pictures import PictureLoader
from inspan.front.requests.prompts import ContextExceeded, Job, Prompt, encode_prompt
from inspan.text.content import Part

TOKEN_BYTES = 40  # an integer, and its place in a list
_KEYED_BYTES = 128  # the same in a dict or a set
_LOGPROB_BYTES = 256  # a token and its score, as objects and then as JSON
_BASE_BYTES = 4096
_GREEDY_BELOW = 1e-5
_MAX_BIAS = 100.0
MODELS_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class CheckedJob(NamedTuple):
    job: Job
    requests: list[Request]  # one for each prompt, with no id or seed yet


class Admission:
    """Starts nothing and draws nothing. All but `load_pictures` is safe in any thread."""

    def __init__(self, model: ServedModel, settings: Settings, context: Callable[[], int]) -> None:
        self._model = model
        self._settings = settings
        self._context = context  # which a restart can shorten
        self._pictures = PictureLoader(settings)
        self._spell = functools.lru_cache(4)(functools.partial(_spellings, model))
        eos_tokens = {*model.defaults.eos_tokens, model.tokenizer and model.tokenizer.eos_token}
        self._eos_tokens = frozenset(
            t for t in eos_tokens if isinstance(t, int) and 0 <= t < model.spec.vocab_size
        )

    async def load_pictures(self, prompts: Sequence[list[Part]], owner: int = 0) -> None:
        """Each prompt's image parts get their pictures, for `encode`."""
        await self._pictures.load(self._model, self._context(), prompts, owner)

    def encode(self, text: str, add_special_tokens: bool, images: Sequence[Part] = ()) -> Prompt:
        pictures, limits = [part["image"] for part in images], self._settings.request_limits
        return encode_prompt(
            self._model, text, pictures, add_special_tokens, self._context(), limits
        )

    def check(self, job: Job) -> CheckedJob:
        self._model.require_generation()
        check_limits(job, self._settings.request_limits)
        self.check_priority(job.priority)
        if job.params.stop:
            self._model.require_tokenizer("stop")
        if job.form:
            self._model.require_tokenizer(job.form.field)
            if job.params.allowed_token_ids:
                message = f"`allowed_token_ids` and `{job.form.field}` each constrain the output."
                raise RequestError(f"{message} Give one.", "allowed_token_ids")
        sampling = self._sampling(job.params)
        return CheckedJob(job, [self._request(job, prompt, sampling) for prompt in job.prompts])

    def check_priority(self, priority: int) -> None:
        if priority and self._settings.scheduling_policy == "fcfs":
            message = "`priority` must be 0 with --scheduling-policy fcfs. Leave either out."
            raise RequestError(message, "priority")

    def top_count(self, wanted: int | None, param: str) -> int | None:
        if wanted is not None and 0 <= (most := self._settings.max_logprobs) < wanted:
            message = f"`{param}` is {wanted:,}, and the server's --max-logprobs is {most:,}."
            raise RequestError(f"{message} Ask for fewer.", param)
        return wanted and min(wanted, self._model.spec.vocab_size)

    def _request(self, job: Job, prompt: Prompt, sampling: Sampling) -> Request:
        if not (tokens := self.checked_tokens(prompt.tokens, "prompt")):
            raise RequestError("The prompt is empty. Give it at least one token.", "prompt")
        return Request(
            0,
            tokens,
            self._max_tokens(len(tokens), job.params, self._context()),
            sampling,
            constraint=job.form.constraint if job.form else None,
            images=prompt.images,
            cache_salt=job.cache_salt,
            priority=job.priority,
            adapter=job.adapter or (self._model.adapters.own if self._model.adapters else None),
        )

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
        return min(max(wanted, params.min_tokens), room)

    def _sampling(self, params: SamplingParams) -> Sampling:
        given = {name: getattr(params, name) for name in MODELS_DEFAULTS}
        own = {k: getattr(self._model.defaults, k) if v is None else v for k, v in given.items()}
        stop_tokens = frozenset(self.checked_tokens(params.stop_token_ids or (), "stop_token_ids"))
        if not params.ignore_eos:
            stop_tokens |= self._eos_tokens
        name = "allowed_token_ids"
        allowed = frozenset(self.checked_tokens(params.allowed_token_ids or (), name))
        if allowed and params.min_tokens and allowed <= stop_tokens:
            raise RequestError(f"`{name}` has only stop tokens, which `min_tokens` forbids.", name)
        if params.min_tokens and len(stop_tokens) == self._model.spec.vocab_size:
            message = "`stop_token_ids` has every token, and `min_tokens` forbids them all."
            raise RequestError(f"{message} Leave one of the two out.", "stop_token_ids")
        bias = params.logit_bias or {}
        amounts = (max(-_MAX_BIAS, min(amount, _MAX_BIAS)) for amount in bias.values())
        is_greedy = own["temperature"] < _GREEDY_BELOW or not own["top_p"]
        return Sampling(
            temperature=0.0 if is_greedy else own["temperature"],
            top_k=max(0, min(own["top_k"], self._model.spec.vocab_size)),
            top_p=own["top_p"] or 1.0,
            min_p=own["min_p"],
            repetition_penalty=own["repetition_penalty"],
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            logit_bias=dict(zip(self.checked_tokens(bias, "logit_bias"), amounts, strict=True)),
            min_tokens=params.min_tokens,
            stop_tokens=stop_tokens,
            allowed_tokens=allowed,
            bad_words=self._spell(tuple(params.bad_words)) if params.bad_words else (),
            logprobs=self.top_count(params.logprobs, "logprobs"),
            prompt_logprobs=self.top_count(params.prompt_logprobs, "prompt_logprobs"),
        )

    def checked_tokens(self, values: Iterable[int], param: str) -> list[int]:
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


def _spellings(model: ServedModel, words: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
    """The tokens of each, at the start of a text and after a space."""
    tokenizer, spellings = model.require_tokenizer("bad_words"), set()
    for word, space in itertools.product(words, ("", " ")):
        tokens = tuple(tokenizer.encode(space + word.lstrip(), add_special_tokens=False))
        if len(tokens) > LONGEST_BAD_WORD:
            message = f"Each of `bad_words` may have at most {LONGEST_BAD_WORD} tokens."
            raise RequestError(message, "bad_words")
        if tokens and max(tokens) < model.spec.vocab_size:  # the model cannot write the others
            spellings.add(tokens)
    return tuple(sorted(spellings))


def check_limits(job: Job, limits: Limits) -> None:
    stops = stop_strings(job.params)
    sizes = [
        ("n", job.params.n, "choices"),
        ("stop", len(stops), "stop_strings"),
        ("stop", max(map(len, stops), default=0), "stop_characters"),
        ("bad_words", len(job.params.bad_words or ()), "bad_words"),
    ]
    if job.form:
        sizes.append((job.form.field, size_of(job.form.constraint), "schema_bytes"))
    for param, size, limit in sizes:
        if size > (most := getattr(limits, limit)):
            unit = limit.rpartition("_")[2]
            message = f"`{param}` has {size:,} {unit}, and may have {most:,}. {which_limit(limit)}"
            raise RequestError(message, param)


def token_bytes(logprobs: int | None) -> int:
    return TOKEN_BYTES + (0 if logprobs is None else _LOGPROB_BYTES * (logprobs + 1))


def footprint(request: Request) -> int:
    """About how much memory it takes while it is open, before it has made anything."""
    sampling = request.sampling
    keyed = (
        sampling.logit_bias,
        sampling.stop_tokens,
        sampling.allowed_tokens,
        *sampling.bad_words,
    )
    return (
        _BASE_BYTES
        + token_bytes(sampling.prompt_logprobs) * len(request.prompt)
        + TOKEN_BYTES * len(request.output)
        + _KEYED_BYTES * sum(map(len, keyed))
        + sum(len(image.pixels) for image in request.images)
        + (len(request.constraint.source) if request.constraint else 0)
    )
