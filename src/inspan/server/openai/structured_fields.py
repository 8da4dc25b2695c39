"""The three ways in which a body asks for structured output."""

from typing import Any, Literal

import msgspec

from inspan.core.errors import RequestError
from inspan.front.requests.params import Form
from inspan.server.openai.sampling_body import SamplingBody


class _JsonSchema(msgspec.Struct, frozen=True):
    """`name`, `description` and `strict` change nothing: a schema is always enforced."""

    schema: dict[str, Any] | None = None


class _ResponseFormat(msgspec.Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _StructuredOutputs(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool | None = None
    whitespace_pattern: str | None = None
    disable_fallback: bool | None = None  # there is no other back end to fall back on
    disable_additional_properties: bool | None = None
    structural_tag: Any = None


class StructuredFields(SamplingBody, kw_only=True):
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs = _StructuredOutputs()
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def form(self) -> Form | None:
        own = self.structured_outputs
        for name in ("disable_additional_properties", "structural_tag"):
            if getattr(own, name):
                message = f"This server does not support `structured_outputs.{name}`. Leave it out."
                raise RequestError(message, "structured_outputs")
        asked = self._asked()
        if len(asked) > 1:
            names = " and ".join(f"`{name}`" for name in asked)
            raise RequestError(f"{names} each constrain the output. Give one.", next(iter(asked)))
        for name, form in asked.items():
            return Form.of(
                name,
                **form,
                disable_any_whitespace=bool(own.disable_any_whitespace),
                whitespace_pattern=own.whitespace_pattern or self.guided_whitespace_pattern,
            )
        return None

    def _asked(self) -> dict[str, dict[str, Any]]:
        """The form that each field asks for, if it asks for any."""
        kinds = ("json", "regex", "choice", "grammar")
        own = {kind: getattr(self.structured_outputs, kind) for kind in (*kinds, "json_object")}
        forms = {
            "response_format": _form_of(self.response_format),
            "structured_outputs": own,
            **{f"guided_{kind}": {kind: getattr(self, f"guided_{kind}")} for kind in kinds},
        }
        return {
            name: form
            for name, form in forms.items()
            if any(value not in (None, False) for value in form.values())
        }


def _form_of(wanted: _ResponseFormat | None) -> dict[str, Any]:
    if wanted is None or wanted.type == "text":
        return {}
    if wanted.type == "json_object":
        return {"json_object": True}
    if wanted.json_schema is None:
        raise RequestError(
            "A `response_format` of type `json_schema` needs `json_schema.schema`.",
            "response_format",
        )
    schema = wanted.json_schema.schema
    return {"json_object": True} if schema is None else {"json": schema}
