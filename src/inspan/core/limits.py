"""How much one request, or one client, may ask for. docs/limits.md says what each bounds."""

from typing import Annotated

import msgspec

_Count = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]


class Limits(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The keys of --request-limits."""

    body_bytes: _Count = 64 << 20
    json_depth: Annotated[int, msgspec.Meta(ge=8, le=256)] = 128  # Python's stack allows no more
    json_values: _Count = 1 << 21
    prompt_bytes: _Count | None = None  # None follows the context's length
    messages: _Count = 10_000
    choices: _Count = 1024
    texts: _Count = 2048
    stop_strings: _Count = 256
    stop_characters: _Count = 4096
    bad_words: _Count = 1024
    schema_bytes: _Count = 1 << 20
    image_bytes: _Count = 32 << 20
    image_pixels: _Count = 64_000_000
    queued_bytes: _Count = 4 << 30
    client_seconds: Annotated[float, msgspec.Meta(gt=0, le=86400)] = 300.0
    fetch_seconds: Annotated[float, msgspec.Meta(gt=0, le=86400)] = 20.0

    @property
    def request_bytes(self) -> int:
        """The most that one request may take of the queue."""
        return self.queued_bytes // 8


def which_limit(name: str) -> str:
    """The last sentence of a refusal."""
    return f"The limit is `{name}` of --request-limits."
