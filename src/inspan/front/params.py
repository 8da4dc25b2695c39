"""How a caller asks for tokens to be picked. Names and meanings are vLLM's."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import NamedTuple

from inspan.core.errors import RequestError
from inspan.core.limits import Limits, which_limit
from inspan.front.structured import StructuredOutputsParams, constraint_of, size_of

_MAX_COUNT = 2**31 - 1


class _Range(NamedTuple):
    kind: type
    low: float
    high: float
    optional: bool = True


_RANGES = {
    "n": _Range(Integral, 1, _MAX_COUNT, optional=False),
    "temperature": _Range(Real, 0, 1e6),
    "top_p": _Range(Real, 0, 1),
    "top_k": _Range(Integral, -1, _MAX_COUNT),
    "min_p": _Range(Real, 0, 1),
    "presence_penalty": _Range(Real, -2, 2, optional=False),
    "frequency_penalty": _Range(Real, -2, 2, optional=False),
    "repetition_penalty": _Range(Real, 1e-6, 1e6),
    "seed": _Range(Integral, -(2**63), 2**64 - 1),
    "max_tokens": _Range(Integral, 0, _MAX_COUNT),
    "min_tokens": _Range(Integral, 0, _MAX_COUNT, optional=False),
    "logprobs": _Range(Integral, 0, _MAX_COUNT),
    "prompt_logprobs": _Range(Integral, 0, _MAX_COUNT),
}
_SWITCHES = ("ignore_eos", "detokenize", "skip_special_tokens", "include_stop_str_in_output")


@dataclass(kw_only=True)
class SamplingParams:
    """Temperature, top-p, top-k, min-p and the repetition penalty default to the model's own."""

    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    # Special tokens that stay in the text, for a parser to find.
    _markers: frozenset[int] = field(default=frozenset(), repr=False)

    def __post_init__(self) -> None:
        check_params(self)


def stop_strings(params: SamplingParams) -> list[str]:
    return [params.stop] if isinstance(params.stop, str) else list(params.stop or ())


def given_fields(params: SamplingParams | StructuredOutputsParams) -> dict[str, object]:
    """The fields that a request can give and that are not None, as plain data."""
    fields: dict[str, object] = {
        name: value
        for name, value in vars(params).items()
        if value is not None and not name.startswith("_")
    }
    if isinstance(structured := fields.get("structured_outputs"), StructuredOutputsParams):
        fields["structured_outputs"] = given_fields(structured)
        if structured._starts_after:
            fields["structured_outputs_after"] = structured._starts_after
    return fields


def check_params(params: SamplingParams) -> None:
    """All that can be checked without knowing the model."""
    for name, allowed in _RANGES.items():
        value = getattr(params, name)
        if value is None and allowed.optional:
            continue
        if not _is(value, allowed.kind) or not allowed.low <= value <= allowed.high:
            kind = "a whole number" if allowed.kind is Integral else "a number"
            raise _bad(name, f"{kind} from {allowed.low:,} to {allowed.high:,}", value)
    for name in _SWITCHES:
        if getattr(params, name) not in (True, False):
            raise _bad(name, "true or false", getattr(params, name))
    if params.max_tokens is not None and params.min_tokens > params.max_tokens:
        raise _bad("min_tokens", f"at most `max_tokens`, {params.max_tokens}", params.min_tokens)
    if not isinstance(params.structured_outputs, StructuredOutputsParams | None):
        raise _bad("structured_outputs", "a StructuredOutputsParams", params.structured_outputs)
    _check_stops(params)
    _check_allowed_tokens(params)
    bias = params.logit_bias or {}
    if not isinstance(bias, Mapping) or not all(
        _is(token, Integral) and _is(amount, Real) and -math.inf <= amount <= math.inf
        for token, amount in bias.items()
    ):
        raise _bad("logit_bias", "a map from token ids to numbers", bias)


def check_limits(params: SamplingParams, limits: Limits) -> None:
    stops = stop_strings(params)
    sizes = [
        ("n", params.n, "choices"),
        ("stop", len(stops), "stop_strings"),
        ("stop", max(map(len, stops), default=0), "stop_characters"),
    ]
    if structured := params.structured_outputs:
        sizes.append((structured._param, size_of(constraint_of(structured)), "schema_bytes"))
    for param, size, limit in sizes:
        if size > (most := getattr(limits, limit)):
            unit = limit.rpartition("_")[2]
            message = f"`{param}` has {size:,} {unit}, and may have {most:,}. {which_limit(limit)}"
            raise RequestError(message, param)


def check_logprobs(count: int | None, most: int, param: str) -> None:
    if count is not None and 0 <= most < count:
        message = f"`{param}` is {count:,}, and the server's --max-logprobs is {most:,}."
        raise RequestError(f"{message} Ask for fewer.", param)


def _check_stops(params: SamplingParams) -> None:
    if not isinstance(params.stop, str | Sequence | None) or not all(
        isinstance(stop, str) and stop for stop in stop_strings(params)
    ):
        raise _bad("stop", "a string or a list of strings, none of them empty", params.stop)
    if params.stop and not params.detokenize:
        raise RequestError("`stop` needs text. Leave `detokenize` on, or use `stop_token_ids`.")
    if params.stop_token_ids is not None and not _are_tokens(params.stop_token_ids):
        raise _bad("stop_token_ids", "a list of token ids", params.stop_token_ids)


def _check_allowed_tokens(params: SamplingParams) -> None:
    name, tokens = "allowed_token_ids", params.allowed_token_ids
    if tokens is not None and not (_are_tokens(tokens) and tokens):
        raise _bad(name, "a list of one or more token ids", tokens)
    if tokens and params.structured_outputs:
        other = params.structured_outputs._param
        raise RequestError(f"`{name}` and `{other}` each constrain the output. Give one.", name)


def _are_tokens(values: object) -> bool:
    return isinstance(values, Sequence) and all(_is(value, Integral) for value in values)


def _is(value: object, kind: type) -> bool:
    return type(value) is int or (isinstance(value, kind) and not isinstance(value, bool))


def _bad(name: str, expected: str, value: object) -> RequestError:
    return RequestError(f"`{name}` must be {expected}, not {reprlib.repr(value)}.", name)
