"""The body of a chat completion, and its translation into a `Chat`."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from inspan.core.errors import RequestError
from inspan.front.requests.params import Count
from inspan.server.chat.request import Chat, ThinkingTokens
from inspan.server.openai.generation_body import GenerationBody
from inspan.server.openai.tool_choice import tool_choice
from inspan.text.tools import chat_tools, function_tool


class ChatBody(GenerationBody, kw_only=True):
    unsupported: ClassVar[Mapping[str, Collection[object]]] = {
        **GenerationBody.unsupported,
        "audio": (),
        "chat_template": (),
        "mm_processor_kwargs": ({},),
        "modalities": (["text"],),
        "moderation": (),
        "web_search_options": (),
    }
    harmless: ClassVar[Collection[str]] = (
        *GenerationBody.harmless,
        "prediction",
        "prompt_cache_options",
        "verbosity",  # a hint that only OpenAI's own models read
    )

    messages: list[Any]
    logprobs: bool = False
    top_logprobs: Count = 0
    prompt_logprobs: Count | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False  # the template writes them
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    thinking_token_budget: ThinkingTokens = -1
    include_reasoning: bool = True
    tools: list[Any] = msgspec.field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    # What OpenAI had before `tools`.
    functions: list[Any] = msgspec.field(default_factory=list)
    function_call: str | dict[str, Any] = "auto"

    def chats(self, conversations: Sequence[Sequence[Any]]) -> list[Chat]:
        """They share one copy of the tools."""
        first = self.chat(conversations[0])
        return [first, *(dataclasses.replace(first, messages=one) for one in conversations[1:])]

    def chat(self, messages: Sequence[Any]) -> Chat:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        if self.functions and self.tools:
            raise RequestError("Give `tools` or `functions`, not both.", "functions")
        legacy = [function_tool(one, f"functions[{i}]") for i, one in enumerate(self.functions)]
        wanted = self.function_call if legacy else self.tool_choice
        prompts = self.add_generation_prompt
        return Chat(
            messages=messages,
            tools=legacy or chat_tools(self.tools),
            tool_choice=tool_choice(wanted, self.parallel_tool_calls and not legacy),
            variables=({"documents": self.documents} if self.documents else {})
            | self.chat_template_kwargs,
            effort=self.reasoning_effort,
            thinking_tokens=self.thinking_token_budget,
            shows_reasoning=self.include_reasoning,
            add_generation_prompt=not self.continue_final_message if prompts is None else prompts,
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
        )
