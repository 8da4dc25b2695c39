"""What the user asked of the HTTP server, as against the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000
DEFAULT_SHUTDOWN_SECONDS = 25.0  # Kubernetes kills a pod 30 s after SIGTERM


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model_names: tuple[str, ...]
    shutdown_timeout: float = DEFAULT_SHUTDOWN_SECONDS
    enable_auto_tool_choice: bool | None = None  # None: the user did not say
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    response_role: str = "assistant"
