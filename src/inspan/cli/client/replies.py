"""The parts of an OpenAI-compatible server's replies that `chat` and `bench` read."""

import json
from typing import Any

import msgspec

from inspan.cli.terminal import one_line


class Delta(msgspec.Struct, frozen=True):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Choice(msgspec.Struct):
    """Completions fill `text`, and chats `delta`."""

    text: str | None = None
    delta: Delta = Delta()
    finish_reason: str | None = None

    @property
    def answer(self) -> str:
        return self.text or self.delta.content or ""

    @property
    def reasoning(self) -> str:
        return self.delta.reasoning or self.delta.reasoning_content or ""


class PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int = 0
    prompt_tokens_details: PromptDetails | None = None


class Chunk(msgspec.Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None


class Model(msgspec.Struct):
    id: str


class ModelList(msgspec.Struct):
    data: list[Model]


def error_message(body: bytes) -> str:
    """The message in any of the shapes that servers give an error, or else the body itself."""
    text = body.decode(errors="replace")
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        found = None
    for key in ("error", "detail", "message"):
        if isinstance(found, dict):
            found = found.get(key, found)
    return one_line(found if isinstance(found, str) else text)


class EventStream:
    """Server-sent events, from bytes that may be cut anywhere."""

    def __init__(self) -> None:
        self._unfinished_line = b""
        self._data_lines: list[bytes] = []

    def feed(self, received: bytes) -> list[bytes]:
        """The data of each event that these bytes complete."""
        *lines, self._unfinished_line = (self._unfinished_line + received).split(b"\n")
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data_lines.append(line[5:].strip())
            elif self._data_lines and line in (b"", b"\r"):
                if data := b"\n".join(self._data_lines):
                    events.append(data)
                self._data_lines.clear()
        return events
