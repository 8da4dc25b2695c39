"""Flags and checks shared by the commands that call a running server."""

import argparse
import os
from urllib.parse import urlsplit, urlunsplit

from inspan.core.errors import InspanError, bad_setting
from inspan.server.options import DEFAULT_HOST, DEFAULT_PORT

DEFAULT_URL = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}/v1"


def add_remote_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--api-key", help="sent as a bearer token (default: $OPENAI_API_KEY)")
    parser.add_argument(
        "--timeout",
        type=float,
        default=600.0,
        metavar="SECONDS",
        help="how long the server may stay silent (default: %(default)g)",
    )


def bad_flag(flag: str, value: object, fix: str) -> InspanError:
    return bad_setting(f"{flag} cannot be {value!r}.", fix)


def api_root(url: str) -> str:
    """The address that routes are added to, from a bare host or from any route's full address."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host = (parts.hostname or "").encode("idna")  # raises on a name that DNS cannot carry
        is_valid = parts.scheme in ("http", "https") and len(host.split()) == 1 and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise bad_flag("The server's URL", url, f"Write it like {DEFAULT_URL}.")
    if parts.username is not None or parts.query:
        raise bad_setting(
            "The server's URL cannot hold a user name or a query.",
            f"Write it like {DEFAULT_URL}, and give any key with --api-key.",
        )
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/completions")
    return urlunsplit((parts.scheme, parts.netloc, path or "/v1", "", ""))


def api_key(args: argparse.Namespace) -> str:
    key: str = args.api_key if args.api_key is not None else os.environ.get("OPENAI_API_KEY", "")
    key = key.strip()
    if not (key.isascii() and key.isprintable()):
        raise bad_setting(
            "The API key holds a character that an HTTP header cannot carry.",
            "Copy it into --api-key or OPENAI_API_KEY again.",
        )
    return key


def silence_seconds(args: argparse.Namespace) -> float:
    if not 0 < args.timeout < float("inf"):
        raise bad_flag("--timeout", args.timeout, "Give a number of seconds above 0.")
    return float(args.timeout)
