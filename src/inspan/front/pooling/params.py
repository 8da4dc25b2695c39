"""What a request for embeddings or scores may ask."""

from typing import Annotated, Any, Literal

import msgspec

from inspan.core.errors import RequestError

Dimensions = Annotated[int, msgspec.Meta(ge=1)]
Truncation = Annotated[int, msgspec.Meta(ge=-1)]
TokenCount = Annotated[int, msgspec.Meta(ge=0)]
Side = Literal["left", "right"]


class PoolingParams(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """docs/embeddings.md describes each field. None follows the checkpoint."""

    dimensions: Dimensions | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: Truncation | None = None
    truncation_side: Side = "right"
    add_special_tokens: bool = True
    prompt_name: str | None = None
    instruction: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    max_tokens_per_query: TokenCount = 0
    max_tokens_per_doc: TokenCount = 0


def checked_params(fields: dict[str, Any]) -> PoolingParams:
    try:
        return msgspec.convert(fields, PoolingParams)
    except msgspec.ValidationError as error:
        raise RequestError(f"{error}.".replace("`$.", "`")) from None
