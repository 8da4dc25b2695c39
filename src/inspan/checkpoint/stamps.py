"""Telling whether a model's files are still those that a server started with."""

import functools
import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from inspan.core.errors import Cause, InspanError

_SAMPLES = 64
_SAMPLE_BYTES = 1 << 16
_DIGEST_DIGITS = 12


def describe_file(path: Path) -> str:
    """Samples tell a model from its fine-tune, without the minutes that reading it all takes."""
    try:
        now = path.stat()
        return _sampled(path, now.st_size, (now.st_ino, now.st_mtime_ns, now.st_ctime_ns))
    except OSError as error:
        return f"unreadable ({error.strerror})"


def stamp_files(paths: Iterable[Path]) -> dict[str, str]:
    return {str(path): _stamp(path) for path in paths}


def require_unchanged(stamps: Mapping[str, str]) -> None:
    for path, stamp in stamps.items():
        if _stamp(Path(path)) != stamp:
            raise InspanError(
                Cause.MODEL_DAMAGED,
                f"{path} was changed or removed after the server started, "
                "so a new worker would go on with another model.",
                "Start the server again. Put a new model's files in a folder of their own.",
            )


def _stamp(path: Path) -> str:
    """Samples can miss a change to a few tensors of a large file, and its time does not."""
    description = describe_file(path)
    try:
        now = path.stat()
    except OSError:
        return description
    is_sampled = now.st_size > _SAMPLES * _SAMPLE_BYTES
    return f"{description}, written at {now.st_mtime_ns}" if is_sampled else description


@functools.lru_cache(maxsize=4096)
def _sampled(path: Path, size: int, version: tuple[int, ...]) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return f"{size:,} bytes (digest {digest.hexdigest()[:_DIGEST_DIGITS]})"
