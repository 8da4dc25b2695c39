"""The body of a request for a response."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from inspan.core.errors import RequestError
from inspan.front.requests.params import Count, Form
from inspan.front.requests.prompts import Job
from inspan.server.chat.request import Chat, ThinkingTokens
from inspan.server.openai.responses.items import Item
from inspan.server.openai.sampling_body import SamplingBody
from inspan.server.openai.tool_choice import tool_choice
from inspan.text.conversation import Message
from inspan.text.tools import Tool


class _Reasoning(msgspec.Struct, frozen=True):
    effort: str | None = None
    summary: str | None = None  # of any kind, it is the whole reasoning


class _Text(msgspec.Struct):
    format: dict[str, Any] | None = msgspec.field(default_factory=lambda: {"type": "text"})


class ResponsesBody(SamplingBody, kw_only=True):
    unsupported: ClassVar[Mapping[str, Collection[object]]] = {
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "prompt": (),
        "structured_outputs": ({},),
    }
    harmless: ClassVar[Collection[str]] = (
        "client_metadata",
        "max_tool_calls",  # counts only the tools that OpenAI runs
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "stream_options",
        "user",
    )

    model: str = ""
    input: str | list[Item] = msgspec.field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    stream: bool = False
    store: bool = True
    background: bool = False
    metadata: dict[str, Any] = msgspec.field(default_factory=dict)
    include: list[str] = msgspec.field(default_factory=list)
    truncation: Literal["auto", "disabled"] = "disabled"
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = _Reasoning()
    thinking_token_budget: ThinkingTokens = -1
    text: _Text = msgspec.field(default_factory=_Text)
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    max_output_tokens: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] | None = None
    top_logprobs: Count = 0

    @property
    def items(self) -> list[Item]:
        return (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )

    def chat(self, history: Sequence[Message], tools: Sequence[Tool]) -> Chat:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return Chat(
            messages=[*system, *history],
            tools=tools,
            tool_choice=tool_choice(self.tool_choice, self.parallel_tool_calls),
            variables=self.chat_template_kwargs,
            effort=self.reasoning.effort,
            thinking_tokens=self.thinking_token_budget,
        )

    def job(self) -> Job:
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        logprobs = self.top_logprobs if wants_logprobs else None
        return self.job_with(self._form(), max_tokens=self.max_output_tokens, logprobs=logprobs)

    def _form(self) -> Form | None:
        match self.text.format:
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return Form.of("text.format", json_object=True)
            case {"type": "json_schema", "schema": dict(schema)}:
                return Form.of("text.format", json=schema)
        raise RequestError(
            '`text.format` must be of type "text", "json_object" or "json_schema" with a `schema`.',
            "text.format",
        )
