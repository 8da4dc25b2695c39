"""What the user asked of the HTTP server, as against the engine."""

import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta

from inspan.core.flags import Count, Flag

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000
_Seconds = Annotated[float, Meta(gt=0, lt=2**31)]


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model_names: tuple[str, ...]
    takes_any_name: bool = False
    updates_adapters: bool = False
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    tls: ssl.SSLContext | None = None
    gpu_share_of_all: float | None = None  # a --gpu-memory-utilization that several models share

    # fmt: off
    default_chat_template_kwargs: Annotated[dict[str, Any], Flag("Chat", "JSON",
        "Variables for the template. A request's own win.")] = field(default_factory=dict)
    response_role: Annotated[str, Flag("Chat", "ROLE", "The role in replies.")] = "assistant"
    enable_auto_tool_choice: Annotated[bool | None, Flag("Chat", "",
        "Let the model decide whether to call a tool.")] = None
    tool_call_parser: Annotated[str | None, Flag("Chat", "NAME",
        "The format of tool calls. Default: the template's.")] = None
    reasoning_parser: Annotated[str | None, Flag("Chat", "NAME",
        "The format of reasoning. Default: the template's.")] = None

    root_path: Annotated[str, Flag("Server", "PATH",
        "The prefix under which a proxy shows the server.")] = ""
    disable_fastapi_docs: Annotated[bool, Flag("Server", "",
        "Leave out /docs, /redoc and /openapi.json.")] = False
    enable_request_id_headers: Annotated[bool, Flag("Server", "",
        "Send each request's X-Request-Id back, or a new one.")] = False
    enable_log_requests: Annotated[bool, Flag("Server", "",
        "Log each request's route, status and duration.")] = False

    max_loaded_models: Annotated[Count | None, Flag("Several models", "N",
        "The most that are loaded at once. Default: as many as fit.")] = None
    idle_unload: Annotated[_Seconds | None, Flag("Several models", "SECONDS",
        "Unload a model that has had no request for this long. Default: never.")] = None
    model_wait_timeout: Annotated[_Seconds, Flag("Several models", "SECONDS",
        "How long a request may wait for its model to be loaded.")] = 600
    enable_sleep_mode: Annotated[bool, Flag("Several models", "",
        "Serve /sleep, /wake_up and /is_sleeping.")] = False

    max_num_queued_reqs: Annotated[Count, Flag("Limits", "N",
        "Choices that may be running or waiting. More get a 429.")] = 16384

    allowed_origins: Annotated[Sequence[str], Flag("Browsers", "LIST",
        "The sites whose pages may call, besides this server's own and those on loopback. "
        "Default: those that have a key.")] = ()
    allowed_hosts: Annotated[Sequence[str], Flag("Browsers", "LIST",
        "The names under which a proxy shows the server, or *. On loopback and without keys, "
        "other names are refused.")] = ()
    allowed_methods: Annotated[Sequence[str], Flag("Browsers", "LIST",
        "The methods that pages may use. Default: all.")] = ("*",)
    allowed_headers: Annotated[Sequence[str], Flag("Browsers", "LIST",
        "Their headers. Default: all.")] = ("*",)
    allow_credentials: Annotated[bool, Flag("Browsers", "", "Let pages send cookies.")] = False

    shutdown_timeout: Annotated[float, Meta(ge=0, lt=2**31), Flag("Recovery", "SECONDS",
        "How long SIGTERM waits for open requests. Kubernetes allows 30.")] = 25
    # fmt: on
