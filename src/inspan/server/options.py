"""What the user asked of the HTTP server, as against the engine."""

from dataclasses import dataclass

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model_names: tuple[str, ...]
