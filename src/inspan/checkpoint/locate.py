"""Turning what the user typed into a folder, downloading from the hub if need be."""

import os
from pathlib import Path
from typing import Any

from inspan.checkpoint.tensors import (
    INDEX_FILE,
    PICKLED_FILE,
    PICKLED_INDEX_FILE,
    entry_file,
    weight_files,
)
from inspan.core.errors import Cause, InspanError
from inspan.core.settings import Settings

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    INDEX_FILE,
]


def is_from_hub(model: str) -> bool:
    return not os.path.exists(os.path.expanduser(model))


def locate_checkpoint(settings: Settings) -> Path:
    """What `open_checkpoint` takes, in the layout that the settings ask for."""
    return locate(settings.model, settings.revision, settings.download_dir)


def fetch_copy(settings: Settings, theirs: Path) -> Path:
    """This machine's copy of the hub checkpoint that another machine has at `theirs`."""
    own = locate(settings.model, theirs.name, settings.download_dir)
    if settings.load_format != "dummy":
        fetch_weights(settings.model, own, settings.download_dir)
    return own


def locate(model: str, revision: str | None, cache: str | None = None) -> Path:
    """A folder with the model's small files, so that it can be refused before a long download."""
    path = os.path.expanduser(model)  # os.path, since Path raises on names that cannot exist
    if os.path.isdir(path):
        if revision is not None:
            raise InspanError(
                Cause.BAD_SETTING,
                f"--revision picks a version on the hub, but {model} is a folder.",
                "Leave --revision out, or give the model's hub name.",
            )
        return Path(path).resolve()
    exists = os.path.exists(path)
    if exists or not model or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise InspanError(
            Cause.MODEL_NOT_FOUND,
            f"{model} is not a folder." if exists else f"There is no folder {model!r}.",
            "Give the folder that holds config.json (in a container, mount it), or a hub name.",
        )
    return _download(model, revision, _SMALL_FILES, cache, shows_bars=False)


def fetch_weights(model: str, folder: Path, cache: str | None = None) -> None:
    """Complete a folder that `locate` returned."""
    if os.path.isdir(os.path.expanduser(model)):
        return

    def fetch(names: list[str]) -> None:
        if missing := [name for name in names if not (folder / name).exists()]:
            # A snapshot's folder is named after its commit, which pins weights to the config.
            _download(model, folder.name, missing, cache, shows_bars=True)

    fetch(weight_files(folder))
    if not (folder / entry_file(folder)).exists():  # the repository has no safetensors
        fetch([PICKLED_INDEX_FILE, PICKLED_FILE])
        if (folder / PICKLED_INDEX_FILE).exists():
            fetch(weight_files(folder))


def _download(
    repo: str, revision: str | None, files: list[str], cache: str | None, shows_bars: bool
) -> Path:
    # Slow to import, and folders need none of it.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

    try:
        folder = snapshot_download(
            repo,
            revision=revision,
            allow_patterns=files,
            cache_dir=cache and os.path.abspath(os.path.expanduser(cache)),
            tqdm_class=None if shows_bars else Hidden,
        )
        return Path(folder)
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise _explain(repo, revision, error) from None


def _explain(repo: str, revision: str | None, error: Exception) -> InspanError:
    name = f"{repo} at revision {revision}" if revision else repo
    status = _http_status(error)
    if status in (401, 403):
        seen = f"{name} is not a folder, and the hub refused it (HTTP {status})."
        fix = "Check the name. For a gated or private model, get access to it and set HF_TOKEN."
    elif status == 404:
        seen = f"{name} is not a folder, and the hub does not have it (HTTP 404)."
        fix = "Check the spelling of the name and of --revision."
    else:
        reason = str(error).strip().partition("\n")[0]
        seen = f"{name} is not a folder, and downloading it failed: {reason}"
        fix = "Check the name, the network, HF_HUB_OFFLINE and the free disk space."
    return InspanError(Cause.MODEL_NOT_FOUND, seen, fix)


def _http_status(error: BaseException | None) -> int | None:
    """The client reports a 403 as a connection problem, and keeps the status in the cause."""
    while error is not None:
        status: int | None = getattr(getattr(error, "response", None), "status_code", None)
        if status:
            return status
        error = error.__cause__
    return None
