"""Standard output, whose reader may be one such as `head` that leaves early."""

import os
import sys


def print_result(text: str) -> None:
    """The command goes on without a reader, so its files and its exit status are the same."""
    encoding = sys.stdout.encoding
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:
        discard_output()


def discard_output() -> None:
    """Or Python would fail again as it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
