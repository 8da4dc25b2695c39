"""Checking chat messages, and bringing them into the form that templates expect."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from inspan.core.errors import RequestError
from inspan.text.content import Part, images_in, plain_content, readable, string_field, unseen

Message = dict[str, Any]
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_REASONING_PARTS = ("thinking", "reasoning")
_LEGACY_CALL_ID = "call00000"


class _Arguments(dict[str, Any]):
    """Parsed, but with the client's own spelling at hand for the templates that want text."""

    __slots__ = ("_text",)
    _text: str


def plain_messages(messages: object) -> list[Message]:
    """A copy of each message, with plain content and no null fields."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("`messages` must be a list of at least one message.", "messages")
    plain: list[Message] = []
    for index, message in enumerate(messages):
        plain.append(_plain_message(message, f"messages[{index}]", plain))
    return plain


def is_from_tool(role: str, earlier: Sequence[Message]) -> bool:
    """Many agents send what a tool has read in a user's message, straight after the results."""
    return role == "tool" or (role == "user" and bool(earlier) and earlier[-1]["role"] == "tool")


def image_parts(messages: Iterable[Message]) -> list[Part]:
    """Those of plain messages, in order."""
    return [part for message in messages for part in images_in(message["content"])]


def describe_images_of_tools(messages: Sequence[Message]) -> None:
    """In plain messages, for a model that takes none."""
    of_tools = (m for i, m in enumerate(messages) if is_from_tool(m["role"], messages[i - 1 : i]))
    for part in image_parts(of_tools):
        del part["image"]
        part |= unseen("an image")


def tool_call(call_id: str, name: str, arguments: object) -> Message:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parsed_arguments(arguments: object) -> Mapping[str, Any]:
    """Templates want an object. A call that was cut short must be taken back too, as it is."""
    if isinstance(arguments, Mapping):
        return arguments
    if not isinstance(arguments, str) or not arguments.strip():
        return {}
    try:
        parsed = _Arguments(msgspec.json.decode(arguments, type=dict[str, Any] | None) or {})
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return {"arguments": arguments}
    parsed._text = arguments
    return parsed or {}


def arguments_text(arguments: Mapping[str, Any]) -> str:
    if isinstance(arguments, _Arguments):
        return arguments._text
    return json.dumps(arguments, ensure_ascii=False, default=str)


def _plain_message(message: object, where: str, earlier: Sequence[Message]) -> Message:
    if not isinstance(message, dict | Mapping):  # the first is far quicker to check
        raise RequestError(f"`{where}` must be an object with `role` and `content`.", where)
    plain = {key: value for key, value in message.items() if value is not None}
    role = plain.get("role")
    if role not in _ROLES:
        raise RequestError(f"`{where}.role` must be one of: {', '.join(_ROLES)}.", f"{where}.role")
    if role == "function":
        plain |= {"role": "tool", "tool_call_id": _LEGACY_CALL_ID}
    elif role == "assistant":
        _gather_reasoning(plain)
        plain.setdefault("content", plain.get("refusal", ""))
    elif "content" not in plain and role != "tool":
        raise RequestError(f"`{where}` has no `content`.", f"{where}.content")
    if legacy := plain.pop("function_call", None):
        plain.setdefault("tool_calls", [{"id": _LEGACY_CALL_ID, "function": legacy}])
    if calls := plain.pop("tool_calls", None):  # templates test for the key
        plain["tool_calls"] = _plain_calls(calls, f"{where}.tool_calls")
    content = plain.get("content", "")
    plain["content"] = plain_content(
        readable(content) if is_from_tool(plain["role"], earlier) else content, f"{where}.content"
    )
    return plain


def _gather_reasoning(message: Message) -> None:
    """Clients send it under three names or as a part, and templates read two of those names."""
    found = [message.get(name) for name in _REASONING_FIELDS]
    if isinstance(parts := message.get("content"), list):
        found += [part.get(part["type"], part.get("text")) for part in filter(_is_thought, parts)]
        message["content"] = [part for part in parts if not _is_thought(part)]
    for name in _REASONING_FIELDS:
        if not isinstance(message.get(name), str):
            message.pop(name, None)
    if texts := [text for text in found if isinstance(text, str)]:
        message |= {"reasoning_content": texts[0], "thinking": message.get("thinking", texts[0])}


def _is_thought(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _REASONING_PARTS


def _plain_calls(calls: object, where: str) -> list[Message]:
    if not isinstance(calls, list | tuple):
        raise RequestError(f"`{where}` must be a list.", where)
    plain = []
    for index, call in enumerate(calls):
        function = call.get("function") if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping):
            raise RequestError(f"`{where}[{index}]` must be an object with a `function`.", where)
        name = string_field(function, "name", f"{where}[{index}].function")
        arguments = parsed_arguments(function.get("arguments"))
        plain.append(tool_call(str(call.get("id") or ""), name, arguments))
    return plain
