"""Keeping the compiled library between starts. The cache only saves time: it may fail freely."""

import contextlib
import ctypes
import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

from inspan.core.cache import cache_folder, write_whole
from inspan.kernels.cpu.compiler import BuildError, Compiler

_FOLDER = "cpu-kernels-v1"  # a file is the library, then its SHA-256
_DIGEST_BYTES = 32
_TURN_SECONDS = 30.0


def load_or_build(compiler: Compiler) -> ctypes.PyDLL:
    cached = cache_folder() / _FOLDER / f"{compiler.fingerprint()}.so"
    with contextlib.suppress(OSError):
        return _load_if_whole(cached)
    with _taking_turns(cached.parent):
        with contextlib.suppress(OSError):
            return _load_if_whole(cached)
        return _build(compiler, cached)


@contextlib.contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
    """So that ranks which start together build once. Building without a turn is safe too."""
    deadline = time.monotonic() + _TURN_SECONDS
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            lock = os.open(folder, os.O_RDONLY)
            held.callback(os.close, lock)
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.05)
        yield


def _build(compiler: Compiler, cached: Path) -> ctypes.PyDLL:
    try:
        with tempfile.TemporaryDirectory(prefix="inspan-") as folder:
            built = Path(folder, cached.name)
            compiler.build(built)
            with contextlib.suppress(OSError):
                library = built.read_bytes()
                write_whole(cached, library + sha256(library).digest())
                return _load_if_whole(cached)  # first, as /tmp is often mounted noexec
            return ctypes.PyDLL(str(built))
    except OSError as error:
        raise BuildError(f"the library cannot be written or loaded: {error}") from None


def _load_if_whole(path: Path) -> ctypes.PyDLL:
    """Loading a library that is cut short would kill the process with SIGBUS."""
    content = path.read_bytes()
    if sha256(content[:-_DIGEST_BYTES]).digest() != content[-_DIGEST_BYTES:]:
        raise OSError(f"{path} is damaged")
    return ctypes.PyDLL(str(path))
