"""Printing: others' text made safe, to a reader such as `head` that may leave early."""

import os
import sys

# Every terminal command begins with one of these, so no sequence can be split to slip through.
_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_VISIBLE = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"}
_VISIBLE[ord("\r")] = ""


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


def printable(text: str) -> str:
    return text.translate(_VISIBLE)


def one_line(text: str, limit: int = 400) -> str:
    line = printable(" ".join(text.split()))
    return line if len(line) <= limit else f"{line[:limit]}..."
