"""The body of a request for a message, and its translation into a `Chat`."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from inspan.core.errors import RequestError
from inspan.front.requests.params import Form, SamplingParams
from inspan.front.requests.prompts import Job
from inspan.server.anthropic.blocks import Blocks, InputMessage, chat_messages
from inspan.server.body import Body, Label
from inspan.server.chat.request import Chat, ThinkingTokens, ToolChoice, pass_over_hosted_tool
from inspan.text.tools import Tool, function_tool

_FUNCTION_KEYS = {
    "name": "name",
    "description": "description",
    "input_schema": "parameters",
    "strict": "strict",
}


class _ToolChoice(msgspec.Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(msgspec.Struct, frozen=True):
    type: str
    display: str | None = None
    budget_tokens: ThinkingTokens | None = None


class _OutputFormat(msgspec.Struct, frozen=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(msgspec.Struct, frozen=True):
    effort: str | None = None
    format: _OutputFormat | None = None


class CountTokensBody(Body, kw_only=True):
    unsupported: ClassVar[Mapping[str, Collection[object]]] = {
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "thread": (),
    }
    harmless: ClassVar[Collection[str]] = (
        "cache_control",
        "inference_geo",
        "metadata",
        "service_tier",
        "speed",
    )

    model: str = ""
    messages: Annotated[list[InputMessage], msgspec.Meta(min_length=1)]
    system: Blocks = ""
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _OutputFormat | None = None  # the earlier place of `output_config.format`
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    def chat(self) -> Chat:
        """A final message from the assistant is the start of the answer."""
        messages = chat_messages(self.system, self.messages)
        final = messages[-1] if messages else {}
        is_begun = final.get("role") == "assistant" and not final["tool_calls"]
        if is_begun and not final["content"]:
            messages, is_begun = messages[:-1], False
        budget = self.thinking.budget_tokens if self.thinking else None
        return Chat(
            messages=messages,
            tools=self._tools(),
            tool_choice=self._tool_choice(),
            variables=self.chat_template_kwargs,
            effort=self.output_config.effort,
            thinks=self.thinking.type != "disabled" if self.thinking else None,
            thinking_tokens=-1 if budget is None else budget,
            add_generation_prompt=not is_begun,
            continue_final_message=is_begun,
        )

    def _tools(self) -> list[Tool]:
        tools = []
        for index, tool in enumerate(self.tools):
            if tool.get("type") in (None, "custom"):
                function = {ours: tool.get(theirs) for theirs, ours in _FUNCTION_KEYS.items()}
                tools.append(function_tool(function, f"tools[{index}]"))
            else:
                pass_over_hosted_tool(tool["type"])
        return tools

    def _tool_choice(self) -> ToolChoice:
        kind, name = self.tool_choice.type, self.tool_choice.name
        if kind != "tool":
            several = not self.tool_choice.disable_parallel_tool_use
            return ToolChoice("required" if kind == "any" else kind, None, several)
        if name is None:
            raise RequestError('A `tool_choice` of type "tool" needs a `name`.', "tool_choice")
        return ToolChoice("required", [name], several=False)


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: int
    stream: bool = False
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    cache_salt: Label = ""

    def job(self) -> Job:
        wanted = self.output_config.format or self.output_format
        params = SamplingParams(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
        )
        form = Form.of("output_config", json=wanted.schema) if wanted else None
        return Job(params, form=form, cache_salt=self.cache_salt)
