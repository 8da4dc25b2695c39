"""What passes between the front and the engine for one completion."""

from typing import Literal

import msgspec

from inspan.core.errors import Fault
from inspan.core.model.lora import Adapter
from inspan.core.model.vision import Image

FinishReason = Literal["stop", "length"]
LONGEST_BAD_WORD = 64  # tokens


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    """How the worker picks tokens, with every default already filled in."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    allowed_tokens: frozenset[int] = frozenset()  # empty for all
    bad_words: tuple[tuple[int, ...], ...] = ()
    min_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None
    prompt_logprobs: int | None = None


class Constraint(msgspec.Struct, frozen=True):
    """The form that an output must have. The source of a `choice` is a JSON list."""

    kind: Literal["json", "regex", "choice", "grammar"]
    source: str
    whitespace: str | None = None  # a regular expression for the gaps in JSON; None for ours
    starts_after: str = ""  # the output is free until it has this text


class Texts(msgspec.Struct, frozen=True, array_like=True):
    """Makes a prompt one or more texts, which lie end to end and each get a vector."""

    lengths: list[int]
    second_parts: list[int]  # for each: how many tokens at its end have the second token type
    unpooled: int = 0  # tokens at the start of each


class Request(msgspec.Struct, frozen=True):
    id: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    output: list[int] = []  # what it had made before it was resumed
    constraint: Constraint | None = None
    images: tuple[Image, ...] = ()  # in the prompt's order
    cache_salt: str = ""  # only requests with the same one share a prefix
    priority: int = 0  # lower runs first
    adapter: Adapter | None = None
    texts: Texts | None = None
    is_urgent: bool = False  # it has waited its turn once, so it passes others of its priority

    @property
    def context(self) -> int:
        """What it needs of a model's length, beside `max_tokens`. A vector takes no position."""
        return max(self.texts.lengths) - 1 if self.texts else len(self.prompt)


class TokenLogprobs(msgspec.Struct, frozen=True, array_like=True):
    """A chosen token's score and the likeliest tokens, before penalties and temperature."""

    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]


class Output(msgspec.Struct, array_like=True, omit_defaults=True):
    """What one step added to one request. An empty one says that its grammar has compiled."""

    request_id: int
    tokens: list[int]
    cached_tokens: int = 0
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    fault: Fault | None = None
    refusal: str | None = None  # why its grammar cannot be used
    prompt_logprobs: list[TokenLogprobs] | None = None  # with the first token; none for token 0
    vectors: bytes = b""  # float32, for each of its texts
