"""How a caller asks for tokens to be picked, and for their form. Names and meanings are vLLM's."""

import copy
import functools
import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from inspan.core.errors import RequestError
from inspan.core.protocol.request import Constraint

Count = Annotated[int, Meta(ge=0, lt=2**31)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(min_length=1)]
_Word = Annotated[str, Meta(max_length=1024, pattern=r"\S")]
_KINDS = ("json", "json_object", "regex", "choice", "grammar")
# Fields of vLLM's that scripts pass with a value that asks for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "extra_args": ({},),
    "guided_decoding": (),
    "length_penalty": (1,),
    "logits_processors": ([], ()),
    "thinking_token_budget": (-1,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Give exactly one of the first five. `grammar` is llguidance's Lark, or GBNF."""

    json: str | Mapping[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        _constraint_of(self)


class SharedSampling(msgspec.Struct, kw_only=True):
    """The fields that SamplingParams and each of OpenAI's APIs take in the same way."""

    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: _Share | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Annotated[Sequence[int], Meta(min_length=1)] | None = None
    bad_words: Sequence[_Word] | None = None
    seed: int | None = None
    min_tokens: Count = 0
    stop: _Stop | Sequence[_Stop] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False


class SamplingParams(SharedSampling, kw_only=True):
    """Temperature, top-p, top-k, min-p and the repetition penalty default to the model's own."""

    n: Annotated[int, Meta(ge=1, lt=2**31)] = 1
    max_tokens: Count | None = 16
    logprobs: Count | None = None
    prompt_logprobs: Count | None = None
    detokenize: bool = True
    structured_outputs: StructuredOutputsParams | None = None

    spaces_between_special_tokens: bool | None = None  # none are added, whatever this says
    best_of: int | None = None
    extra_args: Any = None
    guided_decoding: Any = None
    length_penalty: Any = None
    logits_processors: Any = None
    thinking_token_budget: Any = None
    truncate_prompt_tokens: Any = None
    use_beam_search: Any = None

    @classmethod
    def from_optional(cls, **fields: Any) -> "SamplingParams":
        """None means the default, except for `max_tokens`, where it means no limit."""
        return cls(**{k: v for k, v in fields.items() if v is not None or k == "max_tokens"})

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def __post_init__(self) -> None:
        """Checks all that needs no model, and turns NumPy's values into Python's."""
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise _bad("structured_outputs", self.structured_outputs, "Use StructuredOutputsParams")
        for name, neutral in (_NEUTRAL | {"best_of": (1, self.n)}).items():
            if (value := getattr(self, name)) not in (None, *neutral):
                raise _bad(name, value, "Inspan does not support it, so leave it out")
        for name, kind, default in _CHECKED:
            if (value := getattr(self, name)) is default:
                continue
            try:
                plain = msgspec.to_builtins(value, builtin_types=[bytes], enc_hook=_as_python)
                setattr(self, name, msgspec.convert(plain, kind))
            except (msgspec.ValidationError, TypeError, UnicodeError) as error:
                raise _bad(name, value, str(error)) from None
        if self.seed and not -(2**63) <= self.seed < 2**64:
            raise _bad("seed", self.seed, "It must fit 64 bits")
        if any(map(math.isnan, (self.logit_bias or {}).values())):
            raise _bad("logit_bias", self.logit_bias, "Each amount must be a number")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise _bad("min_tokens", self.min_tokens, f"`max_tokens` is {self.max_tokens}")
        if self.stop and not self.detokenize:
            raise RequestError("`stop` needs text. Leave `detokenize` on, or use `stop_token_ids`.")


_CHECKED = [
    (field.name, field.type, field.default)
    for field in msgspec.structs.fields(SamplingParams)
    if field.name != "structured_outputs"
]


@dataclass(frozen=True)
class Form:
    """The form that an output must have, and the `field` of the request that errors name."""

    asked: StructuredOutputsParams
    field: str = "structured_outputs"
    starts_after: str = ""  # the output is free until it has this text, such as "</think>"

    @classmethod
    def of(cls, field: str, starts_after: str = "", **asked: Any) -> "Form":
        try:
            return cls(StructuredOutputsParams(**asked), field, starts_after)
        except RequestError as error:
            raise RequestError(str(error).replace(str(error.param), field, 1), field) from None

    @functools.cached_property
    def constraint(self) -> Constraint:
        return _constraint_of(self.asked, self.starts_after)


def stop_strings(params: SamplingParams) -> list[str]:
    return [params.stop] if isinstance(params.stop, str) else list(params.stop or ())


def size_of(constraint: Constraint) -> int:
    return len((constraint.source + (constraint.whitespace or "")).encode())


def _as_python(value: Any) -> object:
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else list(value)


def _bad(name: str, value: object, why: str) -> RequestError:
    return RequestError(f"`{name}` cannot be {reprlib.repr(value)}. {why}.", name)


def _constraint_of(params: StructuredOutputsParams, starts_after: str = "") -> Constraint:
    """Checks the types. Whether the grammar is sound shows when the engine compiles it."""

    def bad(problem: str) -> RequestError:
        return RequestError(f"`structured_outputs` {problem}.", "structured_outputs")

    given = [kind for kind in _KINDS if getattr(params, kind) not in (None, False)]
    if len(given) != 1:
        kinds = ", ".join(f"`{kind}`" for kind in _KINDS)
        raise bad(f"takes exactly one of {kinds}, and has {' and '.join(given) or 'none'}")
    if not isinstance(params.whitespace_pattern, str | None):
        raise bad("needs `whitespace_pattern` to be a regular expression")
    if params.disable_any_whitespace and params.whitespace_pattern:
        raise bad("takes `disable_any_whitespace` or `whitespace_pattern`, not both")
    whitespace = "" if params.disable_any_whitespace else params.whitespace_pattern
    try:
        constraint = Constraint(*_source(params), whitespace, starts_after)
        size_of(constraint)  # which finds half of a surrogate pair
    except (TypeError, ValueError, RecursionError) as error:
        raise bad(f"has a bad `{given[0]}`: {error}") from None
    return constraint


def _source(params: StructuredOutputsParams) -> tuple[Any, str]:
    if params.json_object:
        return "json", '{"type": "object"}'
    if isinstance(params.json, Mapping):
        return "json", json.dumps(dict(params.json), allow_nan=False)
    if (options := params.choice) is not None:
        is_list = isinstance(options, Sequence) and not isinstance(options, str)
        if not (is_list and options and all(isinstance(option, str) for option in options)):
            raise TypeError("it must be a list of one or more strings")
        return "choice", json.dumps(list(options), ensure_ascii=False)
    for kind in ("json", "regex", "grammar"):
        if isinstance(source := getattr(params, kind), str):
            return kind, source
    raise TypeError("it must be a string" + (" or a dict" if params.json is not None else ""))
