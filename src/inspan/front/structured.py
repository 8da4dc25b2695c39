"""How a caller asks for output of a given form. Names and meanings are vLLM's."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from inspan.core.errors import RequestError
from inspan.core.request import Constraint

_KINDS = ("json", "json_object", "regex", "choice", "grammar")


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
    # The output is free until it has this text, such as "</think>". The prompt does not count.
    _starts_after: str = field(default="", repr=False)
    _param: str = field(default="structured_outputs", repr=False)  # the field that errors name

    def __post_init__(self) -> None:
        constraint_of(self)


def constraint_of(params: StructuredOutputsParams) -> Constraint:
    """Checks the types. Whether the grammar is sound shows when the engine compiles it."""

    def bad(problem: str) -> RequestError:
        return RequestError(f"`{params._param}` {problem}.", params._param)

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
        constraint = Constraint(*_source(params), whitespace, params._starts_after)
        size_of(constraint)  # which finds half of a surrogate pair
    except (TypeError, ValueError, RecursionError) as error:
        raise bad(f"has a bad `{given[0]}`: {error}") from None
    return constraint


def size_of(constraint: Constraint) -> int:
    return len((constraint.source + (constraint.whitespace or "")).encode())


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
