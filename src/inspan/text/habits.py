"""What a chat template cannot take, found by trying it, and conversations fitted to that.

A conversation is changed only where the template would refuse it or drop a part of it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from inspan.core.errors import RequestError
from inspan.text import past_calls
from inspan.text.chat_template import ChatTemplate
from inspan.text.content import Content, as_parts, joined
from inspan.text.conversation import Message, tool_call
from inspan.text.replies.call_formats import CallFormat
from inspan.text.replies.learning import own_format, written_calls
from inspan.text.replies.parsers import thought_of
from inspan.text.tools import Tool

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SIGN = "Zq7probe"
_SYSTEM_ROLES = ("system", "developer")
_USER: Message = {"role": "user", "content": "Hello"}
_ANSWER: Message = {"role": "assistant", "content": "Hi"}
_ASKING: Message = {"role": "user", "content": _SIGN}
_AROUND_AN_IMAGE: Content = [*as_parts(_SIGN), {"type": "image"}, *as_parts(_SIGN)]
_Rewriting = Callable[[list[Message]], list[Message]]
_CALL_FORMS: tuple[tuple[_Rewriting, ...], ...] = (
    (),
    (past_calls.with_arguments_as_text,),
    (past_calls.with_calls_alone,),
    (past_calls.with_arguments_as_text, past_calls.with_calls_alone),
)


def _tool(name: str, **more: str) -> Message:
    function = {"name": name, **more, "parameters": {"type": "object", "properties": {}}}
    return {"type": "function", "function": function}


def _tool_turn(*names: str, call_id: str = "abcdefghi", **fields: str) -> list[Message]:
    calls = [tool_call(call_id, "f", {name: 1}) for name in names]
    result = {"role": "tool", "tool_call_id": call_id, "content": "1"}
    assistant = {"role": "assistant", "content": "", **fields, "tool_calls": calls}
    return [_USER, assistant, *[result] * len(calls)]


class Habits:
    def __init__(self, template: ChatTemplate, **variables: object) -> None:
        """`variables` are given in every try."""
        self.template = template
        self._variables = variables
        other = template.for_tools
        self.with_tools: Habits = (
            Habits(other, tools=[_tool("g", description="")]) if other else self
        )
        self._keeps_system_after = functools.cache(self._try_system_after)
        self._shows_images_of = functools.cache(self._try_images_of)
        self._takes_effort = functools.cache(self._try_effort)

    @functools.cached_property
    def shows_tools(self) -> bool:
        return self._shows([_USER], tools=[_tool(_SIGN, description="")])

    @functools.cached_property
    def spelled(self) -> str:
        """A text with all the template's markers, some of which it may put together from parts."""
        thoughtful = _ANSWER | {"reasoning_content": "Hm", "thinking": "Hm"}
        return self.template.source + self._write_reply(thoughtful, ())

    @functools.cached_property
    def sample_call(self) -> str:
        """Two calls as the template writes them, or one, or nothing."""
        count = 1 if self._drops_later_calls else 2
        return written_calls(self._write_reply, thought_of(self.spelled), count)

    @functools.cached_property
    def call_format(self) -> CallFormat | None:
        """That of the sample, if it can be read."""
        return own_format(self.sample_call, thought_of(self.spelled))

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
        messages = list(map(self._with_joined_texts, messages))
        if any(map(_is_silent, messages[:-1])) and self._refuses_silence:
            messages = [*(m for m in messages[:-1] if not _is_silent(m)), messages[-1]]
        messages = self._place_system_messages(messages)
        if any("tool_calls" in message for message in messages):
            return self._in_its_call_form(list(map(self._fit_content, self._fit_calls(messages))))
        return list(map(self._fit_content, messages))

    def _with_joined_texts(self, message: Message) -> Message:
        if isinstance(parts := message["content"], str):
            return message
        return message | {"content": self.template.join_texts(parts)}

    def _fit_content(self, message: Message) -> Message:
        content: Content = message["content"]
        if isinstance(content, list):
            mark = self._image_mark
            if not mark:
                raise RequestError(
                    "The chat template has no place for images. "
                    "Start the server with a --chat-template that has.",
                    "messages",
                )
            if self._shows_images_of(message["role"]):
                parts = [part if "text" in part else {"type": "image"} for part in content]
                return message | {"content": parts}
            content = "".join(part.get("text", mark) for part in content)
        return message | {"content": as_parts(content) if self._needs_parts else content}

    def _fit_calls(self, messages: list[Message]) -> list[Message]:
        if self._needs_short_ids:
            messages = list(map(past_calls.with_short_ids, messages))
        if self._names_calls_by_id:
            messages = past_calls.with_names_in_ids(messages)
        if self._refuses_text_with_reasoning:
            messages = list(map(past_calls.with_text_in_reasoning, messages))
        return past_calls.one_call_a_message(messages) if self._drops_later_calls else messages

    def _place_system_messages(self, messages: list[Message]) -> list[Message]:
        """One that cannot stay keeps its place as the user's words, which spares the cache."""
        runs: list[list[Message]] = []  # each becomes one message
        last_was_moved = False
        for message in messages:
            if message["role"] == "developer" and not self._knows_developer:
                message = message | {"role": "system"}
            role, before = message["role"], runs[-1][0]["role"] if runs else ""
            is_moved = role in _SYSTEM_ROLES and before and not self._keeps_system_after(before)
            if is_moved and (before == "user" or before in _SYSTEM_ROLES):
                runs[-1].append(message)
            elif is_moved:
                runs.append([message | {"role": "user"}])
            elif last_was_moved and role == before == "user":
                runs[-1].append(message)
            else:
                runs.append([message])
            last_was_moved = bool(is_moved)
        return list(map(_as_one, runs))

    @functools.cached_property
    def _needs_parts(self) -> bool:
        in_parts = _USER | {"content": as_parts(_SIGN)}
        return _SIGN not in self._render([_ASKING]) and _SIGN in self._render([in_parts])

    @functools.cached_property
    def _image_mark(self) -> str:
        """What the template writes for an image from the user."""
        mark = _between_signs(self._render([_USER | {"content": _AROUND_AN_IMAGE}]))
        return "" if "type" in mark else mark  # some print a list as Python or JSON does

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
    def _call_form(self) -> tuple[_Rewriting, ...]:
        """The first in which a call is shown, and not as Python prints a dict if that can be."""
        turn = self._in_parts_if_needed(_tool_turn(_SIGN))
        prompts = {form: self._render(_rewritten(turn, form)) for form in _CALL_FORMS}
        shown = [form for form, prompt in prompts.items() if _SIGN in prompt]
        return min(shown, key=lambda form: f"{{'{_SIGN}'" in prompts[form], default=())

    @functools.cached_property
    def shows_calls(self) -> bool:
        return self._shows(_tool_turn(_SIGN))

    @functools.cached_property
    def _needs_short_ids(self) -> bool:
        return self.shows_calls and not self._shows(_tool_turn(_SIGN, call_id="call_1"))

    @functools.cached_property
    def _names_calls_by_id(self) -> bool:
        def shows(call_id: str, name: str) -> bool:
            return self._shows([_USER, _ANSWER | {"tool_calls": [tool_call(call_id, name, {})]}])

        return shows(_SIGN, "f") and not shows("abcdefghi", _SIGN)

    @functools.cached_property
    def _drops_later_calls(self) -> bool:
        return self.shows_calls and not self._shows(_tool_turn("a", _SIGN))

    @functools.cached_property
    def _refuses_text_with_reasoning(self) -> bool:
        return self.shows_calls and not self._shows(_tool_turn(_SIGN, content="a", thinking="b"))

    def _try_system_after(self, role: str) -> bool:
        before = {
            "user": [_USER],
            "assistant": [_USER, _ANSWER],
            "tool": _tool_turn("a"),
        }.get(role, [{"role": role, "content": "Be brief."}])
        after = [] if role in ("user", "tool") else [_USER]
        messages = [*before, {"role": "system", "content": _SIGN}, *after]
        # Gemma's takes it for the model's turn, and objects only once that comes.
        return self._shows(messages) and self._shows([*messages, _ANSWER, _USER])

    def _try_images_of(self, role: str) -> bool:
        before = {"assistant": [_USER], "tool": _tool_turn("a")[:-1]}.get(role, [])
        after = [] if role in ("user", "tool") else [_USER]
        own = {"role": role, "tool_call_id": "abcdefghi", "content": _AROUND_AN_IMAGE}
        prompt = self._render(self._in_its_form([*before, own, *after]))
        return _between_signs(prompt) == self._image_mark

    def _try_effort(self, effort: str) -> bool:
        return self._shows([_ASKING], reasoning_effort=effort)

    def _write_reply(self, reply: Message, tools: Sequence[Tool]) -> str:
        try:
            messages = self.fit_messages([_USER, reply])
            return self.template.render(messages, False, {"tools": self.fit_tools(tools) or None})
        except RequestError:
            return ""

    def _shows(self, messages: list[Message], **variables: object) -> bool:
        return _SIGN in self._render(self._in_its_form(messages), **variables)

    def _in_its_form(self, messages: list[Message]) -> list[Message]:
        return self._in_its_call_form(self._in_parts_if_needed(messages))

    def _in_its_call_form(self, messages: list[Message]) -> list[Message]:
        return _rewritten(messages, self._call_form)

    def _in_parts_if_needed(self, messages: list[Message]) -> list[Message]:
        if not self._needs_parts:
            return messages
        return [message | {"content": as_parts(message["content"])} for message in messages]

    def _render(self, messages: list[Message], **variables: object) -> str:
        try:
            return self.template.render(messages, True, self._variables | variables)
        except RequestError:
            return ""


def _rewritten(messages: list[Message], form: tuple[_Rewriting, ...]) -> list[Message]:
    for rewriting in form:
        messages = rewriting(messages)
    return messages


def _between_signs(prompt: str) -> str:
    return "".join(prompt.split(_SIGN)[1:-1]).strip()


def _is_silent(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _as_one(run: list[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    return run[0] | {"content": joined((message["content"] for message in run), gap="\n\n")}
