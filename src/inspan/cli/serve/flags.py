"""The flags that `inspan serve` honours, and how their values are read.

Most are fields of `Settings` or `ServerOptions`. An error is worded to follow `argument --flag: `.
"""

import json
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import msgspec

from inspan.core.flags import Flag, flags_of
from inspan.core.settings import Settings
from inspan.server.options import DEFAULT_HOST, DEFAULT_PORT, ServerOptions

LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
# fmt: off
FLAGS = {
    **dict(flags_of(Settings(model=""))),
    "spec_method": Flag("Speculation", "NAME", "The config's `method`."),
    "spec_model": Flag("Speculation", "MODEL", "Its `model`."),
    "spec_tokens": Flag("Speculation", "N", "Its `num_speculative_tokens`."),
    "speculative_model": Flag("Speculation", "MODEL", "The older name of --spec-model."),
    "num_speculative_tokens": Flag("Speculation", "N", "The older name of --spec-tokens."),
    "config": Flag("Model", "FILE", "A YAML file of flags. The command line wins over it."),
    "hf_token": Flag("Model", "TOKEN", "For a gated model. Default: $HF_TOKEN, or the login."),
    "host": Flag("Server", "ADDRESS", f"Where to listen. Default: $INSPAN_HOST or {DEFAULT_HOST}."),
    "port": Flag("Server", "N", f"0 picks a free one. Default: {DEFAULT_PORT}."),
    "uds": Flag("Server", "PATH", "Listen on this Unix socket, not on a host and port."),
    "served_model_name": Flag("Server", "NAME...",
        "What clients call the model; '*' is any other name. Replies use the first. With several "
        "models, one for each. Default: MODEL."),
    "api_key": Flag("Server", "KEY...", "Clients must send one of these. Default: $VLLM_API_KEY."),
    "log_level": Flag("Server", "LEVEL", f"One of {', '.join(LOG_LEVELS)}. Default: info. "
        "Start-up and faults are always reported."),
    **dict(flags_of(ServerOptions(model_names=()))),
    "ssl_certfile": Flag("TLS", "FILE", "Serve HTTPS with this PEM certificate chain."),
    "ssl_keyfile": Flag("TLS", "FILE", "Its private key, unless that is in the same file."),
    "ssl_ca_certs": Flag("TLS", "FILE", "The authorities that sign clients' certificates."),
    "ssl_cert_reqs": Flag("TLS", "N",
        "A client's certificate is 0 not asked for (the default), 1 optional, 2 required."),
    "ssl_ciphers": Flag("TLS", "CIPHERS", "OpenSSL's names for the ciphers of TLS 1.2."),
}
# fmt: on
_COUNT = re.compile(r"(\d+(?:_\d+)*(?:\.\d+)?)([kKmMgG]?)", re.ASCII)
_MULTIPLES = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2, "g": 1000**3, "G": 1024**3}


def reader_of(name: str) -> Callable[[str], Any]:
    """Most follow from the word that stands for the value in the help."""
    readers: dict[str, Callable[[str], Any]] = {
        "N": int,
        "SECONDS": float,
        "SHARE": float,
        "GIB": float,
        "TOKENS": token_count,
        "BYTES": token_count,
        "JSON": json_object,
        "LIST": text_list,
        "device_ids": device_list,
        "limit_mm_per_prompt": media_limits,
        "max_model_len": context_length,
        "max_num_queued_reqs": token_count,
        "reasoning_parser": reasoning_parser,
        "tensor_split": share_list,
        "tool_call_parser": tool_parser,
    }
    return readers.get(name) or readers.get(FLAGS[name].value, str)


def token_count(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    match = _COUNT.fullmatch(text.strip())
    count = Decimal(match[1]) * _MULTIPLES[match[2]] if match else None
    if count is None or count != int(count):
        raise ArgumentTypeError(f"{text!r} is not a count such as 4096, 32k or 32K")
    return int(count)


def context_length(text: str) -> int:
    return -1 if text.strip().lower() in ("-1", "auto") else token_count(text)


def device_list(text: str) -> list[int]:
    try:
        return [int(part) for part in text.strip("[]").split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a list of GPUs such as 0,1") from None


def share_list(text: str) -> list[float]:
    try:
        return [float(part) for part in text.strip("[]").split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a list of shares such as 3,1") from None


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
