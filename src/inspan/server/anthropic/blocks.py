"""From Anthropic's content blocks to chat messages."""

import base64
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec

from inspan.core.errors import RequestError
from inspan.text.content import (
    Content,
    gathered,
    joined,
    plain_part,
    readable,
    readable_part,
    string_field,
)
from inspan.text.conversation import Message, tool_call

Blocks = str | list[dict[str, Any]]
_Located = tuple[dict[str, Any], str]  # a block, and its place in the body
# Claude Code starts its system prompt with this line, whose changes would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_SEAL = "inspan1:"


class InputMessage(msgspec.Struct, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: Blocks


def chat_messages(system: Blocks, messages: Sequence[InputMessage]) -> list[Message]:
    """Neighbours that have the same role are one turn, as they are for Anthropic."""
    chat = _system(list(_blocks(system, "system")))
    for role, run in itertools.groupby(enumerate(messages), key=lambda pair: pair[1].role):
        blocks = [b for i, one in run for b in _blocks(one.content, f"messages[{i}].content")]
        chat += {"system": _system, "user": _user, "assistant": _assistant}[role](blocks)
    return chat


def sealed(reasoning: str) -> str:
    """A signature that carries omitted reasoning to the client and back. It hides nothing."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def _unsealed(signature: object) -> str:
    if not isinstance(signature, str) or not signature.startswith(_SEAL):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_SEAL)).decode()
    except ValueError:
        raise RequestError("A thinking block's `signature` was changed.", "messages") from None


def _blocks(content: object, where: str) -> Iterator[_Located]:
    if isinstance(content, str):
        yield {"type": "text", "text": content}, where
    elif isinstance(content, list) and all(isinstance(block, dict) for block in content):
        yield from ((block, f"{where}[{index}]") for index, block in enumerate(content))
    else:
        raise RequestError(f"`{where}` must be a string or a list of blocks.", where)


def _system(blocks: list[_Located]) -> list[Message]:
    parts = itertools.starmap(plain_part, blocks)
    kept = (_BILLING_LINE.sub("", part) if isinstance(part, str) else part for part in parts)
    content = gathered(filter(None, kept))
    return [{"role": "system", "content": content}] if content else []


def _user(blocks: list[_Located]) -> list[Message]:
    results, own = [], []
    for block, where in blocks:
        if block.get("type") == "tool_result":
            inner = _blocks(readable(block.get("content") or ""), f"{where}.content")
            content = gathered(itertools.starmap(_content, inner))
            results.append(
                {
                    "role": "tool",
                    "tool_call_id": string_field(block, "tool_use_id", where),
                    "content": content or ("Error" if block.get("is_error") else ""),
                }
            )
        else:
            # Claude Code puts a PDF that it has read beside the result, not in it.
            own.append(_content(readable_part(block) if results else block, where))
    said = [{"role": "user", "content": gathered(own)}] if own or not results else []
    return results + said


def _assistant(blocks: list[_Located]) -> list[Message]:
    texts, thoughts, calls = [], [], []
    for block, where in blocks:
        kind = block.get("type")
        if kind == "thinking":
            thoughts.append(
                string_field(block, "thinking", where) or _unsealed(block.get("signature"))
            )
        elif kind == "tool_use":
            call_id, name = (string_field(block, key, where) for key in ("id", "name"))
            calls.append(tool_call(call_id, name, block.get("input")))
        elif kind != "redacted_thinking":
            texts.append(_content(block, where))
    reasoning = "\n".join(thoughts) or None
    text = gathered(texts)
    return [{"role": "assistant", "content": text, "reasoning": reasoning, "tool_calls": calls}]


def _content(block: dict[str, Any], where: str) -> Content:
    if block.get("type") == "tool_reference":
        return string_field(block, "tool_name", where)
    if block.get("type") == "search_result":
        heading = [string_field(block, key, where) for key in ("title", "source")]
        inner = _blocks(block.get("content"), f"{where}.content")
        return joined([*heading, *itertools.starmap(plain_part, inner)])
    if block.get("type") == "document":
        heading = [string_field(block, k, where) for k in ("title", "context") if block.get(k)]
        return joined([*heading, *_document(block.get("source"), f"{where}.source")])
    return plain_part(block, where)


def _document(source: object, where: str) -> list[Content]:
    match source:
        case {"type": "text", "data": str(text)}:
            return [text]
        case {"type": "content", "content": content}:
            return list(itertools.starmap(plain_part, _blocks(content, f"{where}.content")))
    raise RequestError(
        f'`{where}` must be of type "text" or "content", since Inspan reads no PDFs.', where
    )
