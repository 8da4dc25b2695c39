"""Comparing the machines' copies of the software and of the model."""

import hashlib
import importlib.metadata
import os
from collections.abc import Mapping
from pathlib import Path

import inspan
from inspan.checkpoint.locate import fetch_weights, locate
from inspan.checkpoint.tensors import entry_file, weight_files
from inspan.core.errors import Cause, InspanError
from inspan.core.settings import Settings

Description = dict[str, str]
_SAMPLES = 64
_SAMPLE_BYTES = 1 << 16
_DIGEST_DIGITS = 12
_MOST_NAMED = 5


def describe_inspan() -> Description:
    """Two clones have the same version whatever their commits, so the code is compared too."""
    package = Path(inspan.__file__).parent
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return {"Inspan": f"{inspan.__version__} (code {digest.hexdigest()[:_DIGEST_DIGITS]})"}


def describe_libraries() -> Description:
    """Triton goes by several names."""
    return {
        name: distribution.version
        for distribution in reversed(list(importlib.metadata.distributions()))
        if (name := distribution.name or "") == "torch" or "triton" in name.split("-")
    }


def find_model(settings: Settings, folder: Path, is_from_hub: bool) -> Path:
    """This machine's copy of the model that the engine's machine has in `folder`."""
    needs_weights = settings.load_format != "dummy"
    if not is_from_hub:
        for candidate in (folder, Path(os.path.expanduser(settings.model))):
            if os.path.isdir(candidate):
                return candidate.resolve()
        raise InspanError(
            Cause.MODEL_NOT_FOUND,
            f"There is no folder {folder}.",
            "Copy or mount the model at the same path on every machine, or give its hub name.",
        )
    if all(os.path.isfile(folder / name) for name in _model_files(folder, needs_weights)):
        return folder
    commit = folder.name  # which a snapshot is named after
    own = locate(settings.model, commit, settings.download_dir)
    if needs_weights:
        fetch_weights(settings.model, own, settings.download_dir)
    return own


def describe_model(settings: Settings, folder: Path) -> Description:
    names = _model_files(folder, needs_weights=settings.load_format != "dummy")
    return {name: _describe_file(folder / name) for name in names if (folder / name).exists()}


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


def _model_files(folder: Path, needs_weights: bool) -> list[str]:
    if not needs_weights:
        return ["config.json"]
    return sorted({"config.json", entry_file(folder), *weight_files(folder)})


def _describe_file(path: Path) -> str:
    """Samples tell a model from its fine-tune, without the minutes that reading it all takes."""
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    except OSError as error:
        return f"unreadable ({error.strerror})"
    return f"{size:,} bytes (digest {digest.hexdigest()[:_DIGEST_DIGITS]})"
