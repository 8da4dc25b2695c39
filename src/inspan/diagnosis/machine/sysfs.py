"""Reading the kernel's files, any of which may be absent or forbidden."""

import re
from pathlib import Path


def text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def number(path: Path) -> int | None:
    try:
        return int(text(path), 0)
    except ValueError:
        return None


def properties(path: Path) -> dict[str, int]:
    """Lines of a name and a number."""
    return {name: int(value) for name, value in re.findall(r"(?m)^(\w+) (\d+)$", text(path))}


def children(folder: Path) -> list[Path]:
    """In order, with 10 after 9."""
    try:
        return sorted(folder.iterdir(), key=lambda child: (len(child.name), child.name))
    except OSError:
        return []
