"""What the user asked of the HTTP server, as against the engine."""

from dataclasses import dataclass

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000
DEFAULT_SHUTDOWN_SECONDS = 25.0  # Kubernetes kills a pod 30 s after SIGTERM


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model_names: tuple[str, ...]
    shutdown_timeout: float = DEFAULT_SHUTDOWN_SECONDS
