"""Listing and downloading a repository's files."""

import contextlib
import glob
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from inspan.core.errors import Cause, InspanError

_LISTING_SECONDS = 30


def download(
    repo: str, revision: str | None, files: Iterable[str], cache: str | None, shows_bars: bool
) -> Path:
    """The snapshot's folder, with those of the files that the repository has."""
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
            allow_patterns=list(map(glob.escape, files)),
            cache_dir=_absolute(cache),
            tqdm_class=None if shows_bars else Hidden,
        )
        return Path(folder)
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise _explain(repo, revision, error) from None


def list_files(repo: str, revision: str | None, cache: str | None) -> list[str]:
    """If the hub does not answer, those that were downloaded before."""
    from huggingface_hub import model_info

    try:
        info = model_info(repo, revision=revision, timeout=_LISTING_SECONDS)
    except Exception as error:
        if snapshot := cached_snapshot(repo, revision, cache):
            return [str(path.relative_to(snapshot)) for path in snapshot.rglob("*")]
        raise _explain(repo, revision, error) from None
    return [file.rfilename for file in info.siblings or []]


def cached_snapshot(repo: str, revision: str | None, cache: str | None) -> Path | None:
    from huggingface_hub import snapshot_download

    with contextlib.suppress(OSError, ValueError):
        folder = snapshot_download(
            repo,
            revision=revision,
            allow_patterns=[],
            cache_dir=_absolute(cache),
            local_files_only=True,
        )
        return Path(folder)
    return None


def _absolute(cache: str | None) -> str | None:
    return cache and os.path.abspath(os.path.expanduser(cache))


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
