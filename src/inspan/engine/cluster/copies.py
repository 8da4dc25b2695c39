"""Comparing the machines' copies of the software and of the model."""

import importlib.metadata
import os
from collections.abc import Mapping
from pathlib import Path

from inspan.checkpoint.layouts import open_checkpoint
from inspan.checkpoint.locate import fetch_copy, locate_checkpoint, split_name
from inspan.checkpoint.stamps import describe_file
from inspan.core.errors import Cause, InspanError
from inspan.core.settings import Settings
from inspan.core.version import exact_version

Description = dict[str, str]
_MOST_NAMED = 5


def describe_inspan() -> Description:
    return {"Inspan": exact_version()}


def describe_libraries() -> Description:
    """Triton goes by several names."""
    return {
        name: distribution.version
        for distribution in reversed(list(importlib.metadata.distributions()))
        if (name := distribution.name or "") == "torch" or "triton" in name.split("-")
    }


def find_model(settings: Settings, path: Path, is_from_hub: bool) -> Path:
    """This machine's copy of the checkpoint that the engine's machine has at `path`."""
    if is_from_hub:
        is_here = os.path.exists(path) and all(map(os.path.isfile, _model_files(settings, path)))
        return path if is_here else fetch_copy(settings, path)
    if os.path.exists(path):
        return path
    if os.path.exists(os.path.expanduser(split_name(settings.model)[0])):
        return locate_checkpoint(settings)
    raise InspanError(
        Cause.MODEL_NOT_FOUND,
        f"There is no model at {path}.",
        "Copy or mount the model at the same path on every machine, or give its hub name.",
    )


def describe_model(settings: Settings, path: Path) -> Description:
    files = _model_files(settings, path)
    return {file.name: describe_file(file) for file in files if file.exists()}


def differences(by_host: Mapping[str, Description]) -> str:
    """How the others differ from the first host, in words. Empty if they do not."""
    (first, ours), *others = by_host.items()
    found = [
        f"{name} is {ours.get(name, 'missing')} on {first} but {theirs.get(name, 'missing')} "
        f"on {host}"
        for host, theirs in others
        for name in sorted(ours.keys() | theirs.keys())
        if ours.get(name) != theirs.get(name)
    ]
    if len(found) > _MOST_NAMED:
        found[_MOST_NAMED:] = [f"and {len(found) - _MOST_NAMED} more"]
    return "; ".join(found)


def _model_files(settings: Settings, path: Path) -> list[Path]:
    checkpoint = open_checkpoint(path)
    names = checkpoint.files(settings.load_format != "dummy")
    names = [name for name in names if settings.max_images or "mmproj" not in name]
    return [checkpoint.folder / n for n in names if settings.speculation or "mtp-" not in n]
