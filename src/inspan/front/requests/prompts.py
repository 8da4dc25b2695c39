"""From a prompt's text and pictures to what the model is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import msgspec

from inspan.core.abandon import stop_if_abandoned
from inspan.core.errors import RequestError
from inspan.core.limits import Limits, which_limit
from inspan.core.model.lora import Adapter
from inspan.core.model.vision import Image
from inspan.front.model.served_model import ServedModel
from inspan.front.requests.params import Form, SamplingParams
from inspan.front.requests.thinking import Budget
from inspan.text.images import Picture
from inspan.text.tokenizer import Tokenizer

Priority = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_BYTES_A_TOKEN = 16  # four times what English or code comes to
_LIKELY_BYTES_A_TOKEN = 6
_PIECE_BYTES = 1 << 15
_LEAST_CONTEXT = 1 << 16


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    images: tuple[Image, ...] = ()


class Job(NamedTuple):
    """What a caller asks for. `form` stands in for the `structured_outputs` of `params`."""

    params: SamplingParams
    prompts: Sequence[Prompt] = ()
    form: Form | None = None
    cache_salt: str = ""  # only jobs with the same one share a prefix
    priority: int = 0  # lower runs first
    markers: frozenset[int] = frozenset()  # special tokens that stay in the text, for a parser
    adapter: Adapter | None = None
    thinking: Budget | None = None


class ContextExceeded(RequestError):
    """Clients that see this shorten their history, and try again."""


class PromptTooLong(ContextExceeded):
    """Far beyond the context, so not worth counting. Claude Code knows the first words."""

    def __init__(self, context: int, size: str, advice: str = "") -> None:
        super().__init__(
            f"The prompt is too long. This model's maximum context length is {context} tokens, "
            f"and {size}. Shorten it. {advice}".rstrip(),
            "prompt",
        )


def countable_tokens(context: int) -> int:
    """A short context does not stop a client from counting the tokens of a long prompt."""
    return max(context, _LEAST_CONTEXT)


def most_prompt_bytes(context: int, limits: Limits) -> int:
    """Tokenising takes a hundred bytes of memory for each of the text's."""
    return limits.prompt_bytes or countable_tokens(context) * _BYTES_A_TOKEN


def encode_prompt(
    model: ServedModel,
    text: str,
    pictures: Sequence[Picture],
    add_special_tokens: bool,
    context: int,
    limits: Limits,
) -> Prompt:
    stop_if_abandoned()
    tokenizer = model.require_tokenizer("prompt")
    most = most_prompt_bytes(context, limits)
    if len(text) > most or len(data := text.encode(errors="replace")) > most:
        raise PromptTooLong(
            context, f"the prompt has over {most:,} bytes", which_limit("prompt_bytes")
        )
    likely_to_fit = max(context * _LIKELY_BYTES_A_TOKEN, _LEAST_CONTEXT * _BYTES_A_TOKEN)
    if len(data) > (limits.prompt_bytes or likely_to_fit):
        _require_near_context(tokenizer, data, context)

    def encode(whole: str) -> list[int]:
        return tokenizer.encode(whole, add_special_tokens)

    if pictures and model.images:
        return Prompt(*model.images.encode(text, pictures, encode))
    return Prompt(encode(text))


def _require_near_context(tokenizer: Tokenizer, data: bytes, context: int) -> None:
    """Counts piece by piece, in little memory. A cut may add a token or two, hence the margin."""
    most, count = context + context // 4, 0
    for start in range(0, len(data), _PIECE_BYTES):
        stop_if_abandoned()
        piece = data[start : start + _PIECE_BYTES].decode(errors="ignore")
        count += len(tokenizer.encode(piece, add_special_tokens=False))
        if count > most:
            raise PromptTooLong(context, f"the prompt has over {most:,}")
