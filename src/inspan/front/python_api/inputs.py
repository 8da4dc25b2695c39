"""The dicts that `LLM` takes as prompts, and its keywords that may ask for nothing."""

from collections.abc import Mapping
from typing import Any, TypedDict

from inspan.core.errors import RequestError

_MEDIA_KEYS = ("multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs")


class _Common(TypedDict, total=False):
    cache_salt: str


class TextPrompt(_Common, total=False):
    prompt: str
    multi_modal_data: Mapping[str, Any]


class TokensPrompt(_Common, total=False):
    prompt_token_ids: list[int]
    prompt: str


def without_empty_keys(prompt: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in prompt.items()
        if value is not None and not (key in _MEDIA_KEYS and isinstance(value, dict) and not value)
    }


def adds_special_tokens(tokenization_kwargs: Mapping[str, Any] | None, usually: bool) -> bool:
    asked = {
        name: value
        for name, value in (tokenization_kwargs or {}).items()
        if value is not None and (name, value) != ("truncation", False)
    }
    adds = asked.pop("add_special_tokens", usually)
    if asked:
        message = f"`tokenization_kwargs` takes only `add_special_tokens`, not {list(asked)}."
        raise RequestError(message, "tokenization_kwargs")
    return bool(adds)


def require_no_processor_kwargs(given: object) -> None:
    if given:
        message = "`mm_processor_kwargs` holds for every prompt. Give it to LLM(...)."
        raise RequestError(message, "mm_processor_kwargs")
