"""The sampling fields that completions, chat completions and Responses all take."""

from typing import Any

from inspan.front.prompts import Priority
from inspan.server.body import Body, Label


class SamplingFields(Body, kw_only=True):
    """Each has the name and the meaning that it has in SamplingParams."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    cache_salt: Label = ""
    priority: Priority = 0

    def shared_sampling(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in SamplingFields.__struct_fields__}
        del fields["cache_salt"], fields["priority"]
        return fields
