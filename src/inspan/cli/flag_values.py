"""The types of flags' values. Each error is worded to follow `argument --flag: `."""

import json
import re
from argparse import ArgumentTypeError
from decimal import Decimal
from typing import Any

import msgspec

_COUNT = re.compile(r"(\d+(?:_\d+)*(?:\.\d+)?)([kKmM]?)", re.ASCII)
_MULTIPLES = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}


def token_count(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    match = _COUNT.fullmatch(text.strip())
    count = Decimal(match[1]) * _MULTIPLES[match[2]] if match else None
    if count is None or count != int(count):
        raise ArgumentTypeError(f"{text!r} is not a count such as 4096, 32k or 32K")
    return int(count)


def context_length(text: str) -> int:
    return -1 if text.strip().lower() in ("-1", "auto") else token_count(text)


def positive_count(text: str) -> int:
    if not (count := token_count(text)):
        raise ArgumentTypeError("it must be at least 1")
    return count


def device_list(text: str) -> list[int]:
    try:
        return [int(part) for part in text.strip("[]").split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a list of GPUs such as 0,1") from None


def seconds(text: str) -> float:
    try:
        if 0 <= float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number of seconds")


def json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ArgumentTypeError(
            f"it takes a JSON object in single quotes, such as '{{\"a\": true}}' ({error})"
        ) from None


def media_limits(text: str) -> dict[str, Any]:
    """JSON, or the `image=2,video=0` of older releases of vLLM."""
    if text.lstrip().startswith("{"):
        return json_object(text)
    try:
        pairs = [pair.split("=") for pair in text.split(",")]
        return {kind.strip().lower(): int(count) for kind, count in pairs}
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a limit such as image=2") from None


def text_list(text: str) -> list[str]:
    """A JSON list, or words with commas between them."""
    if not text.lstrip().startswith("["):
        return [word.strip() for word in text.split(",")]
    try:
        return msgspec.convert(json.loads(text), list[str])
    except (ValueError, msgspec.ValidationError):
        raise ArgumentTypeError(f'{text!r} is not a JSON list such as ["a", "b"]') from None


def tool_parser(text: str) -> str:
    from inspan.text.replies.parsers import TOOL_PARSERS  # only now, to keep the start quick

    return _parser_name(text, TOOL_PARSERS)


def reasoning_parser(text: str) -> str:
    from inspan.text.replies.parsers import REASONING_PARSERS

    return _parser_name(text, REASONING_PARSERS)


def _parser_name(text: str, known: tuple[str, ...]) -> str:
    if text and text not in known:
        raise ArgumentTypeError(
            f"{text!r} is not one of {', '.join(known)}. Leave it out to use the template's format"
        )
    return text
