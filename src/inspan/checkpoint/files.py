"""Reading a model's small files, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

import webencodings

from inspan.core.errors import Cause, InspanError

LFS_POINTER = b"version https://git-lfs"


def damaged(path: Path, problem: str, fix: str = "Download the file again.") -> InspanError:
    return InspanError(Cause.MODEL_DAMAGED, f"{path} {problem}.", fix)


def unsupported_in(path: Path, feature: str) -> InspanError:
    return InspanError(
        Cause.MODEL_UNSUPPORTED,
        f"{path} asks for {feature}, which Inspan does not run.",
        "Use the model in Hugging Face's layout, or another model.",
    )


def read_bytes(path: Path, limit: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit)
    except OSError as error:
        raise InspanError(
            Cause.MODEL_NOT_FOUND,
            f"{path} cannot be read: {error.strerror}.",
            "Check that the model's folder is complete and readable.",
        ) from None
    if data.startswith(LFS_POINTER):
        raise damaged(path, "is a Git LFS pointer, not the file", "Run `git lfs pull` there.")
    return data


def require_size(path: Path, needed: int) -> None:
    size = path.stat().st_size
    if size < needed:
        raise damaged(path, f"is cut short: it has {size:,} of {needed:,} bytes")


def read_text(path: Path) -> str:
    """UTF-8, or what a byte-order mark says."""
    data = read_bytes(path)
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeError:
        raise damaged(path, "is not Unicode text", "Save it as UTF-8.") from None
    return text.replace("\r\n", "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise damaged(path, "does not hold a JSON object")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
