"""What the user asked of the HTTP server, as against the engine."""

import ssl
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000
DEFAULT_SHUTDOWN_SECONDS = 25.0  # Kubernetes kills a pod 30 s after SIGTERM
DEFAULT_QUEUED_REQUESTS = 16384


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model_names: tuple[str, ...]
    shutdown_timeout: float = DEFAULT_SHUTDOWN_SECONDS
    max_num_queued_reqs: int = DEFAULT_QUEUED_REQUESTS
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    tls: ssl.SSLContext | None = None
    root_path: str = ""
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    disable_fastapi_docs: bool = False
    enable_request_id_headers: bool = False
    enable_log_requests: bool = False
    enable_auto_tool_choice: bool | None = None  # None: the user did not say
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    response_role: str = "assistant"
