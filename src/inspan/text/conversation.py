"""Checking chat messages, and bringing them into the form that templates expect."""

from collections.abc import Mapping
from typing import Any

from inspan.core.errors import RequestError

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def plain_messages(messages: object, knows_developer: bool) -> list[dict[str, Any]]:
    """Each message with its content as one string, and without its null fields."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("`messages` must be a list of at least one message.", "messages")
    return [
        _plain_message(message, f"messages[{index}]", knows_developer)
        for index, message in enumerate(messages)
    ]


def _plain_message(message: object, where: str, knows_developer: bool) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise RequestError(f"`{where}` must be an object with `role` and `content`.", where)
    plain = {key: value for key, value in message.items() if value is not None}
    role = plain.get("role")
    if role not in _ROLES:
        raise RequestError(f"`{where}.role` must be one of: {', '.join(_ROLES)}.", f"{where}.role")
    if role == "developer" and not knows_developer:
        plain["role"] = "system"
    if not plain.get("tool_calls"):
        plain.pop("tool_calls", None)  # templates test for the key
    if "content" not in plain and role != "assistant":
        raise RequestError(f"`{where}` has no `content`.", f"{where}.content")
    plain["content"] = _content_text(plain.get("content", ""), f"{where}.content")
    return plain


def _content_text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"`{where}` must be a string or a list of parts.", where)
    return "\n".join(_part_text(part, f"{where}[{index}]") for index, part in enumerate(content))


def _part_text(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else None
    if not isinstance(part, Mapping) or not isinstance(kind, str):
        raise RequestError(f"`{where}` must be an object with a `type`.", where)
    if kind not in _TEXT_PARTS:
        raise RequestError(f"`{where}` is of type {kind!r}, but the model takes only text.", where)
    text = part.get(_TEXT_PARTS[kind])
    if not isinstance(text, str):
        raise RequestError(f"`{where}.{_TEXT_PARTS[kind]}` must be a string.", where)
    return text
