"""The request fields that completions and chat completions share."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar

import msgspec

from inspan.core.errors import RequestError
from inspan.front.requests.prompts import Job
from inspan.server.body import Label
from inspan.server.openai.structured_fields import StructuredFields


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(StructuredFields, kw_only=True):
    unsupported: ClassVar[Mapping[str, Collection[object]]] = {
        "echo": (False,),
        "kv_transfer_params": ({},),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "structural_tag": (),
        "thinking_token_budget": (-1,),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
        "vllm_xargs": ({},),
    }
    harmless: ClassVar[Collection[str]] = (
        "metadata",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    )
    least_tokens: ClassVar[int] = 1

    model: str = ""
    request_id: Label = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    n: int = 1
    best_of: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def token_limit_field(self) -> str:
        return "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"

    def job(self, default_limit: int | None, **more: Any) -> Job:
        if self.best_of not in (None, 1, self.n):
            raise RequestError("This server does not support `best_of`. Use `n`.", "best_of")
        if self.max_tokens is not None and self.max_tokens < self.least_tokens:
            message = f"`max_tokens` must be at least {self.least_tokens}, not {self.max_tokens}."
            raise RequestError(message, "max_tokens")
        limit = default_limit if self.token_limit is None else self.token_limit
        return self.job_with(self.form(), n=self.n, max_tokens=limit, **more)
