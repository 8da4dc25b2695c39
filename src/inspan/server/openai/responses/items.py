"""From the Responses API's flat list of items to chat messages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from inspan.core.errors import RequestError
from inspan.server.openai.responses.tools import CUSTOM_INPUT, SEARCH, offers
from inspan.server.openai.tool_choice import qualified_name
from inspan.text.content import Content, gathered, joined, plain_content, readable, string_field
from inspan.text.conversation import Message, is_from_tool, tool_call

Item = dict[str, Any]
FOUND_TOOLS = "found_tools"
_ROLES = ("system", "developer", "user", "assistant")


def add_items(
    messages: list[Message], items: Sequence[Item], look_up: Callable[[str], Item] | None = None
) -> None:
    """The reasoning, text and calls of one turn are separate items, and become one message."""
    for index, item in enumerate(items):
        where = f"input[{index}]"
        kind = item.get("type") or ("message" if "role" in item else "item_reference")
        if kind == "item_reference" and look_up:
            item = look_up(string_field(item, "id", where))
            kind = item["type"]
        if kind == "message":
            _add_message(messages, item, where)
        elif kind == "reasoning":
            _add_reasoning(messages, item, where)
        elif kind == "web_search_call" or item.get("execution") == "server":
            pass  # another server ran it, and the text after it has what it found
        elif kind == "tool_search_output":
            messages.append(_found_tools(item, where))
        elif kind in ("function_call", "custom_tool_call", "tool_search_call"):
            _assistant(messages).setdefault("tool_calls", []).append(_call(item, where))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            call_id = string_field(item, "call_id", where)
            output = plain_content(readable(item.get("output")), f"{where}.output")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
        else:
            message = f"`{where}` is of type {str(kind)[:80]!r}, which this server does not take."
            raise RequestError(message, where)
    for turn in messages:
        for key, pieces in turn.pop("pieces", {}).items():
            turn[key] = (gathered if key == "content" else joined)(filter(None, pieces))


def _add_message(messages: list[Message], item: Item, where: str) -> None:
    if item.get("role") not in _ROLES:
        raise RequestError(f"`{where}.role` must be one of: {', '.join(_ROLES)}.", f"{where}.role")
    given = item.get("content")
    if is_from_tool(item["role"], messages):
        given = readable(given)
    content = plain_content(given, f"{where}.content")
    if item["role"] == "assistant":
        _extend(_assistant(messages), "content", content)
    else:
        messages.append({"role": item["role"], "content": content})


def _add_reasoning(messages: list[Message], item: Item, where: str) -> None:
    parts = item.get("content") or item.get("summary") or []
    if not isinstance(parts, list) or not all(isinstance(part, Mapping) for part in parts):
        raise RequestError(f"`{where}.content` must be a list of parts.", f"{where}.content")
    for part in parts:
        _extend(_assistant(messages), "reasoning", string_field(part, "text", f"{where}.content"))


def _call(item: Item, where: str) -> Message:
    own_name = SEARCH if item["type"] == "tool_search_call" else string_field(item, "name", where)
    name = qualified_name(item.get("namespace"), own_name)
    arguments = item.get("arguments")
    if item["type"] == "custom_tool_call":
        arguments = {CUSTOM_INPUT: string_field(item, "input", where)}
    return tool_call(string_field(item, "call_id", where), name, arguments)


def _found_tools(item: Item, where: str) -> Message:
    """The message keeps them, so that they are offered in every later turn."""
    if not isinstance(tools := item.get("tools"), list):
        raise RequestError(f"`{where}.tools` must be a list.", f"{where}.tools")
    names = ", ".join(offer.tool.name for offer in offers(tools, f"{where}.tools"))
    call_id, content = string_field(item, "call_id", where), f"Found: {names or 'no tools'}."
    return {"role": "tool", "tool_call_id": call_id, "content": content, FOUND_TOOLS: tools}


def _assistant(messages: list[Message]) -> Message:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _extend(message: Message, key: str, more: Content) -> None:
    """Pieces are joined at the end, or many items would take quadratic time."""
    message.setdefault("pieces", {}).setdefault(key, [message.get(key)]).append(more)
