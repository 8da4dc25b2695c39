"""Where Inspan keeps what saves time on the next start, and how it writes there."""

import contextlib
import os
import tempfile
from pathlib import Path


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME", "")
    return Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "inspan")


def write_whole(path: Path, content: bytes) -> None:
    """Other processes see the old file or the new, and so does the machine after a freeze."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        _sync(draft)
        draft.replace(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems refuse it for a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
