"""Reading public_surface.txt."""

from pathlib import Path

PINNED = Path(__file__).with_suffix(".txt").read_text().splitlines()


def pinned(kind):
    return {line.removeprefix(f"{kind} ") for line in PINNED if line.startswith(f"{kind} ")}


def keys_in(value, path=""):
    """The path to each plain value in some JSON, such as `replicas[].state`."""
    if isinstance(value, dict):
        return {key for name, one in value.items() for key in keys_in(one, f"{path}.{name}")}
    if isinstance(value, list):
        return {key for one in value for key in keys_in(one, f"{path}[]")}
    return {path.removeprefix(".")}
