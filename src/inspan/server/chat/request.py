"""A chat request, in no protocol's words."""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from inspan.core.errors import RequestError
from inspan.text.conversation import plain_messages
from inspan.text.tools import Tool

ThinkingTokens = Annotated[int, msgspec.Meta(ge=-1, lt=2**31)]  # -1 for any number
_log = logging.getLogger(__name__)


class ToolChoice(NamedTuple):
    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None  # None allows every tool
    several: bool = True


@dataclass(kw_only=True)
class Chat:
    messages: Sequence[Any]  # in the form of OpenAI's chat completions
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    variables: Mapping[str, Any] = field(default_factory=dict)
    effort: str | None = None
    thinks: bool | None = None
    thinking_tokens: int = -1
    shows_reasoning: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def __post_init__(self) -> None:
        self.messages = plain_messages(self.messages)

    def callable_tools(self) -> dict[str, Tool]:
        """The template is shown every tool, so that `tool_choice` does not change the prompt."""
        mode, names, _ = self.tool_choice
        tools = {tool.name: tool for tool in self.tools}
        for name in names or ():
            if name not in tools:
                message = f"`tool_choice` names {name[:80]!r}, which is not among the `tools`."
                raise RequestError(message, "tool_choice")
        if names is not None:
            tools = {name: tools[name] for name in names}
        if mode == "required" and not tools:
            raise RequestError("`tool_choice` asks for a call, but has no `tools`.", "tool_choice")
        return {} if mode == "none" else tools


def pass_over_hosted_tool(kind: object) -> None:
    """Agents offer these unasked, and a model is always free not to call a tool."""
    warn_once(f"Not offering tools of type {str(kind)[:80]!a}, which only their vendor can run.")


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    _log.warning(message)
