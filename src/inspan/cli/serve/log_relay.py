"""Standard error behind a bounded buffer, so that a log which nobody reads stops no process."""

import atexit
import contextlib
import os
import queue
import stat
import threading
from collections.abc import Callable

_STDERR = 2
_PIECE_BYTES = 4096
_MOST_PIECES = 4096
_LAST_LINES_SECONDS = 2.0


def relay_stderr() -> Callable[[], None]:
    """Children inherit the relay. Returns what ends it, which an ordinary exit calls too."""
    mode = os.fstat(_STDERR).st_mode
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return lambda: None
    log, (source, sink) = os.dup(_STDERR), os.pipe()
    os.dup2(sink, _STDERR)
    os.close(sink)
    pieces: queue.Queue[bytes] = queue.Queue()
    writer = threading.Thread(target=_write, args=(pieces, log), daemon=True)
    writer.start()
    threading.Thread(target=_read, args=(source, pieces), daemon=True).start()

    def finish() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDERR)
        writer.join(_LAST_LINES_SECONDS)

    return atexit.register(finish)


def _read(source: int, pieces: queue.Queue[bytes]) -> None:
    lost = 0
    while piece := os.read(source, _PIECE_BYTES):
        if pieces.qsize() >= _MOST_PIECES:
            lost += len(piece)
            continue
        note = b"\nThe log was not being read, and lost %d bytes here.\n" % lost if lost else b""
        pieces.put(note + piece)
        lost = 0
    pieces.put(b"")


def _write(pieces: queue.Queue[bytes], log: int) -> None:
    while piece := pieces.get():
        with contextlib.suppress(OSError):
            while piece:
                piece = piece[os.write(log, piece) :]
