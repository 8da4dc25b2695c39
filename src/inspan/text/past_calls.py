"""Rewriting a conversation's tool calls, for templates that take them in only one form."""

import hashlib
import itertools
from collections import OrderedDict, defaultdict, deque

from inspan.text.conversation import Message, arguments_text, tool_call
from inspan.text.tools import MISTRAL_ID_LENGTH


def with_short_ids(message: Message) -> Message:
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


def with_names_in_ids(messages: list[Message]) -> list[Message]:
    """Kimi's template writes only a call's id, which the model knows as `functions.NAME:0`."""
    fitted, numbers, renamed = [], itertools.count(), dict[str, str]()
    for message in messages:
        if calls := message.get("tool_calls"):
            ids = [f"functions.{call['function']['name']}:{next(numbers)}" for call in calls]
            pairs = list(zip(calls, ids, strict=True))
            renamed |= {call["id"]: new for call, new in pairs}
            message = message | {"tool_calls": [call | {"id": new} for call, new in pairs]}
        elif new_id := renamed.get(str(message.get("tool_call_id"))):
            message = message | {"tool_call_id": new_id}
        fitted.append(message)
    return fitted


def with_text_in_reasoning(message: Message) -> Message:
    text = message["content"]
    if "tool_calls" in message and text and isinstance(text, str) and message.get("thinking"):
        return message | {"thinking": f"{message['thinking']}\n\n{text}", "content": ""}
    return message


def with_arguments_as_text(messages: list[Message]) -> list[Message]:
    def as_text(call: Message) -> Message:
        function = call["function"]
        return tool_call(call["id"], function["name"], arguments_text(function["arguments"]))

    return [
        one | {"tool_calls": list(map(as_text, one["tool_calls"]))} if "tool_calls" in one else one
        for one in messages
    ]


def with_calls_alone(messages: list[Message]) -> list[Message]:
    """A message with calls has null for its content, and its text goes into one before it."""
    fitted = []
    for message in messages:
        if "tool_calls" not in message:
            fitted.append(message)
            continue
        if message["content"]:
            fitted.append({"role": "assistant", "content": message["content"]})
        fitted.append(message | {"content": None})
    return fitted


def one_call_a_message(messages: list[Message]) -> list[Message]:
    """Each call gets a message of its own, just before its result."""
    fitted: list[Message] = []
    waiting = _WaitingCalls({})
    for message in messages:
        if message["role"] == "tool":
            fitted += waiting.take(message.get("tool_call_id"))
        else:
            fitted += waiting.left.values()
            waiting = _WaitingCalls(message)
        if "tool_calls" not in message:
            fitted.append(message)
    return [*fitted, *waiting.left.values()]


class _WaitingCalls:
    """The calls of one message that have no result yet, each as a message."""

    def __init__(self, message: Message) -> None:
        self.left: OrderedDict[int, Message] = OrderedDict()
        self._places: defaultdict[str, deque[int]] = defaultdict(deque)
        for place, call in enumerate(message.get("tool_calls", [])):
            speaker = {"role": "assistant", "content": ""} if place else message
            self.left[place] = speaker | {"tool_calls": [call]}
            self._places[call["id"]].append(place)

    def take(self, call_id: object) -> list[Message]:
        """The first with that id, or else the first of all, if any is left."""
        if not self.left:
            return []
        if not (isinstance(call_id, str) and self._places.get(call_id)):
            call_id = next(iter(self.left.values()))["tool_calls"][0]["id"]
        return [self.left.pop(self._places[str(call_id)].popleft())]
