"""Conversations as Mistral's own library writes them, for tokenizers that have no template."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from inspan.core.errors import RequestError
from inspan.text.chat_template import ChatTemplate
from inspan.text.content import Content, Part, as_parts, joined
from inspan.text.conversation import Message
from inspan.text.tekken import GUARD
from inspan.text.tokenizer import Tokenizer
from inspan.text.tools import MISTRAL_ID_LENGTH

VERSIONS = {f"mistral-v{version}-tekken": version for version in (3, 7, 11, 13)}
_GAP = "\n\n"
_END = "</s>"
_CALL_ID = re.compile(f"[a-zA-Z0-9]{{{MISTRAL_ID_LENGTH}}}")


class MistralTemplate(ChatTemplate):
    def __init__(self, version: int, tokenizer: Tokenizer) -> None:
        self._version = version
        self._thinks = version >= 13 and tokenizer.token_id("[THINK]") is not None
        # Parsers are chosen by the markers that a template's source has.
        super().__init__("[TOOL_CALLS]" + "[THINK][/THINK]" * self._thinks, tokenizer.named_tokens)
        self._special = {tokenizer.piece(token) for token in tokenizer.special_tokens}

    def join_texts(self, parts: list[Part]) -> Content:
        return joined([[part for part in parts if part.get("text") != ""]], _GAP)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
    ) -> str:
        """The prompt for a reply is the end of the last message, so there is none to add."""
        turns = list(self._turns(messages))
        users = [turn for turn in turns if turn["role"] == "user"]
        tools = variables.get("tools")
        if tools and users:
            users[0 if self._version >= 13 else -1]["tools"] = list(map(_shown_tool, tools))
        if self._version < 7:
            system = [m["content"] for m in messages if m["role"] == "system" and m["content"]]
            users[-1]["system"] = "".join(self._write(content) + _GAP for content in system)
        return "<s>" + "".join(map(self._write_turn, turns))

    def render_unfinished(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> str:
        if messages[-1]["role"] == "assistant" and messages[-1]["content"]:
            return self.render(messages, False, variables).removesuffix(_END)
        return super().render_unfinished(messages, variables)

    def _turns(self, messages: Sequence[Mapping[str, Any]]) -> Iterator[Message]:
        """Messages that follow each other from the user or the assistant become one."""
        roles = [message["role"] for message in messages if message["role"] != "system"]
        if self._version < 7 and roles[:1] != ["user"]:
            yield {"role": "user", "content": ""}
        calls: list[Message] = []
        for role, group in itertools.groupby(messages, key=lambda message: message["role"]):
            run = list(map(dict, group))
            if role == "tool":
                places = {call["id"]: place for place, call in enumerate(calls)}
                if self._version >= 11:
                    run.sort(key=lambda one: places.get(one.get("tool_call_id"), len(calls)))
                yield from run
            elif role == "system":
                yield from run if self._version >= 7 else ()
            else:
                calls = [call for one in run for call in one.get("tool_calls", [])]
                content = joined(filter(None, (one["content"] for one in run)), _GAP)
                thinking = _GAP.join(filter(None, (one.get("thinking") for one in run)))
                yield {"role": role, "content": content, "calls": calls, "thinking": thinking}

    def _write_turn(self, turn: Message) -> str:
        match turn["role"]:
            case "system":
                return f"[SYSTEM_PROMPT]{self._write(turn['content'])}[/SYSTEM_PROMPT]"
            case "user":
                return self._write_user(turn)
            case "assistant":
                return self._write_assistant(turn)
            case "tool":
                return f"[TOOL_RESULTS]{self._write_result(turn)}[/TOOL_RESULTS]"
        raise _refused(f"there is no role {turn['role']!r}")

    def _write_user(self, turn: Message) -> str:
        parts = as_parts(turn["content"])
        if [part["type"] for part in parts] == ["text", "image"]:  # a lone image goes first
            parts = parts[::-1]
        request = f"[INST]{turn.get('system', '')}{self._write(parts)}[/INST]"
        if "tools" not in turn:
            return request
        return f"[AVAILABLE_TOOLS]{self._write_json(turn['tools'])}[/AVAILABLE_TOOLS]{request}"

    def _write_assistant(self, turn: Message) -> str:
        text, calls = self._write(turn["content"]), turn["calls"]
        if self._thinks and turn["thinking"]:
            text = f"[THINK]{self._write(turn['thinking'])}[/THINK]{text}"
        elif not text and not calls:
            raise _refused("an assistant's message has neither content nor tool calls")
        else:
            text = text.rstrip(" ")
        if self._version >= 11:
            return text + "".join(map(self._write_call, calls)) + _END
        listed = [{**call["function"], "id": self._call_id(call["id"])} for call in calls]
        return text + (f"[TOOL_CALLS]{self._write_json(listed)}" if calls else "") + _END

    def _write_call(self, call: Message) -> str:
        name, arguments = self._write(call["function"]["name"]), call["function"]["arguments"]
        call_id = f"[CALL_ID]{self._call_id(call['id'])}" if self._version < 13 else ""
        return f"[TOOL_CALLS]{name}{call_id}[ARGS]{self._write_json(arguments)}"

    def _write_result(self, turn: Message) -> str:
        text = self._write(turn["content"])
        if self._version >= 13:
            return text
        call_id = self._call_id(turn.get("tool_call_id"))
        if self._version >= 7:
            return f"{call_id}[TOOL_CONTENT]{text}"
        try:
            return _to_json({"content": json.loads(text or "{}"), "call_id": call_id})
        except (ValueError, RecursionError):
            return _to_json({"content": text, "call_id": call_id})

    def _call_id(self, call_id: object) -> str:
        if not isinstance(call_id, str) or not _CALL_ID.fullmatch(call_id):
            raise _refused(f"a tool call's id must be {MISTRAL_ID_LENGTH} letters or digits")
        return call_id

    def _write_json(self, value: object) -> str:
        return self._write(_to_json(value))

    def _write(self, content: Content) -> str:
        """What people wrote stays text, even where it spells a special token."""

        def guarded(found: re.Match[str]) -> str:
            text = found[0]
            return f"{text[0]}{GUARD}{text[1:]}" if text in self._special else text

        return "".join(
            re.sub(r"\[/?\w+\]|</?\w+>", guarded, part["text"]) if "text" in part else "[IMG]"
            for part in as_parts(content)
        )


def _shown_tool(tool: Mapping[str, Any]) -> Message:
    function = tool["function"]
    shown = {
        "name": function["name"],
        "description": function.get("description") or "",
        "parameters": function.get("parameters") or {},
    }
    return {"type": "function", "function": shown}


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _refused(reason: str) -> RequestError:
    return RequestError(f"Mistral's chat format refuses these messages: {reason}.", "messages")
