"""What a chat template cannot take, found by trying it, and conversations fitted to that.

A conversation is changed only where the template would refuse it or drop a part of it.
"""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from inspan.core.errors import RequestError
from inspan.text.chat_template import ChatTemplate
from inspan.text.conversation import Message, tool_call
from inspan.text.tools import MISTRAL_ID_LENGTH, Tool

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SIGN = "Zq7probe"
_SYSTEM_ROLES = ("system", "developer")
_USER: Message = {"role": "user", "content": "Hello"}
_ASKING: Message = {"role": "user", "content": _SIGN}


def _tool(name: str, **more: str) -> Message:
    function = {"name": name, **more, "parameters": {"type": "object", "properties": {}}}
    return {"type": "function", "function": function}


def _tool_turn(*names: str, call_id: str = "abcdefghi", **fields: str) -> list[Message]:
    calls = [tool_call(call_id, "f", {name: 1}) for name in names]
    result = {"role": "tool", "tool_call_id": call_id, "content": "1"}
    assistant = {"role": "assistant", "content": "", **fields, "tool_calls": calls}
    return [_USER, assistant, *[result] * len(calls)]


class Habits:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._keeps_system_after = functools.cache(self._try_system_after)
        self._takes_effort = functools.cache(self._try_effort)

    @functools.cached_property
    def shows_tools(self) -> bool:
        return self._shows([_USER], tools=[_tool(_SIGN, description="")])

    def fit_tools(self, tools: Sequence[Tool]) -> list[Mapping[str, Any]]:
        if tools and self._needs_descriptions:
            return [
                {**t.shown, "function": {"description": "", **t.shown["function"]}} for t in tools
            ]
        return [tool.shown for tool in tools]

    def fit_effort(self, effort: str) -> str:
        """The nearest that the template takes, and of two the higher."""
        if effort not in EFFORTS:
            return effort
        wanted = EFFORTS.index(effort) + 0.25
        nearest = sorted(EFFORTS, key=lambda other: abs(EFFORTS.index(other) - wanted))
        return next(filter(self._takes_effort, nearest), effort)

    def fit_messages(self, messages: list[Message]) -> list[Message]:
        if any(map(_is_silent, messages[:-1])) and self._refuses_silence:
            messages = [*(m for m in messages[:-1] if not _is_silent(m)), messages[-1]]
        messages = self._place_system_messages(messages)
        if not any("tool_calls" in message for message in messages):
            return messages
        if self._needs_short_ids:
            messages = list(map(_with_short_ids, messages))
        if self._refuses_text_with_reasoning:
            messages = list(map(_with_text_in_reasoning, messages))
        return _one_call_a_message(messages) if self._drops_later_calls else messages

    def _place_system_messages(self, messages: list[Message]) -> list[Message]:
        """One that cannot stay keeps its place as the user's words, which spares the cache."""
        placed: list[Message] = []
        last_was_moved = False
        for message in messages:
            if message["role"] == "developer" and not self._knows_developer:
                message = message | {"role": "system"}
            role, before = message["role"], placed[-1]["role"] if placed else ""
            is_moved = role in _SYSTEM_ROLES and before and not self._keeps_system_after(before)
            if is_moved and (before == "user" or before in _SYSTEM_ROLES):
                placed[-1] = _joined(placed[-1], message)
            elif is_moved:
                placed.append(message | {"role": "user"})
            elif last_was_moved and role == before == "user":
                placed[-1] = _joined(placed[-1], message)
            else:
                placed.append(message)
            last_was_moved = bool(is_moved)
        return placed

    @functools.cached_property
    def _knows_developer(self) -> bool:
        developer = {"role": "developer", "content": _SIGN}
        return "developer" in self.template.source and self._shows([developer, _USER])

    @functools.cached_property
    def _needs_descriptions(self) -> bool:
        return self.shows_tools and not self._shows([_USER], tools=[_tool(_SIGN)])

    @functools.cached_property
    def _refuses_silence(self) -> bool:
        silent = {"role": "assistant", "content": ""}
        return self._shows([_ASKING]) and not self._shows([_USER, silent, _ASKING])

    @functools.cached_property
    def _shows_calls(self) -> bool:
        return self._shows(_tool_turn(_SIGN))

    @functools.cached_property
    def _needs_short_ids(self) -> bool:
        return self._shows_calls and not self._shows(_tool_turn(_SIGN, call_id="call_1"))

    @functools.cached_property
    def _drops_later_calls(self) -> bool:
        return self._shows_calls and not self._shows(_tool_turn("a", _SIGN))

    @functools.cached_property
    def _refuses_text_with_reasoning(self) -> bool:
        return self._shows_calls and not self._shows(_tool_turn(_SIGN, content="a", thinking="b"))

    def _try_system_after(self, role: str) -> bool:
        before = {
            "user": [_USER],
            "assistant": [_USER, {"role": "assistant", "content": "Hi"}],
            "tool": _tool_turn("a"),
        }.get(role, [{"role": role, "content": "Be brief."}])
        after = [] if role in ("user", "tool") else [_USER]
        return self._shows([*before, {"role": "system", "content": _SIGN}, *after])

    def _try_effort(self, effort: str) -> bool:
        return self._shows([_ASKING], reasoning_effort=effort)

    def _shows(self, messages: list[Message], **variables: object) -> bool:
        try:
            return _SIGN in self.template.render(messages, True, variables)
        except RequestError:
            return False


def _is_silent(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _joined(first: Message, second: Message) -> Message:
    return first | {"content": f"{first['content']}\n\n{second['content']}"}


def _with_short_ids(message: Message) -> Message:
    def short(call_id: str) -> str:
        if len(call_id) == MISTRAL_ID_LENGTH and call_id.isascii() and call_id.isalnum():
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:MISTRAL_ID_LENGTH]

    if "tool_calls" in message:
        calls = [call | {"id": short(str(call.get("id")))} for call in message["tool_calls"]]
        return message | {"tool_calls": calls}
    if message["role"] == "tool":
        return message | {"tool_call_id": short(str(message.get("tool_call_id")))}
    return message


def _with_text_in_reasoning(message: Message) -> Message:
    if "tool_calls" in message and message["content"] and message.get("thinking"):
        return message | {
            "thinking": f"{message['thinking']}\n\n{message['content']}",
            "content": "",
        }
    return message


def _one_call_a_message(messages: list[Message]) -> list[Message]:
    """Each call gets a message of its own, just before its result."""
    fitted: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            fitted += waiting
            calls = message.get("tool_calls", [])
            speakers = [message, *[{"role": "assistant", "content": ""}] * len(calls)]
            waiting = [
                one | {"tool_calls": [call]} for one, call in zip(speakers, calls, strict=False)
            ]
        elif waiting:
            ids = [one["tool_calls"][0].get("id") for one in waiting]
            own = message.get("tool_call_id")
            fitted.append(waiting.pop(ids.index(own) if own in ids else 0))
        if "tool_calls" not in message:
            fitted.append(message)
    return fitted + waiting
