"""One commit of a hub repository: which files it has, and fetching them by name.

The hub's cache does not say which files a commit has, so a download that was cut short looks like
a model with fewer files. Each listing is therefore kept beside the cache's own folders.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPResponse
from pathlib import Path
from urllib.parse import quote
from urllib.request import Request, urlopen

import msgspec

from inspan.core.cache import write_whole
from inspan.core.errors import Cause, InspanError

_ANSWER_SECONDS = 30
_PARALLEL_FILES = 8
_LISTINGS = "inspan-listings-v1"  # holds REVISION/COMMIT, each a JSON list of names
# By name, since the client's HTTP library differs between its versions.
_NETWORK_ERRORS = ("TransportError", "RequestException", "LocalEntryNotFoundError")
_COMMIT = re.compile(r"[0-9a-f]{40}")


class HubError(InspanError):
    """The hub, or the way to it, failed. A cached copy may still serve."""


@dataclass(frozen=True)
class Snapshot:
    repo: str
    folder: Path
    listed: frozenset[str] | None  # None if the hub never told this machine
    is_online: bool = True

    @classmethod
    def at(cls, repo: str, folder: Path, is_online: bool = True) -> "Snapshot":
        for listing in (folder.parents[1] / _LISTINGS).glob(f"*/{folder.name}"):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                names = msgspec.json.decode(listing.read_bytes(), type=frozenset[str])
                return cls(repo, folder, names, is_online)
        return cls(repo, folder, None, is_online)

    def names(self) -> list[str]:
        cached = (str(path.relative_to(self.folder)) for path in self.folder.rglob("*"))
        return sorted(cached if self.listed is None else self.listed)

    def may_have(self, name: str) -> bool:
        return self.listed is None or name in self.listed

    def fetch(self, names: Iterable[str], shows_bars: bool = False) -> None:
        """Those of the files that the commit has."""
        missing = [n for n in names if self.may_have(n) and not (self.folder / n).exists()]
        if missing and self.is_online:
            with _bars(shows_bars), ThreadPoolExecutor(_PARALLEL_FILES) as pool:
                list(pool.map(self._download, missing))
        elif missing and self.listed is not None:
            raise self.lacks(missing[0])

    def open(self, name: str) -> HTTPResponse:
        """The file as a stream, of which the hub's client cannot take just the start."""
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        request = Request(hf_hub_url(self.repo, name, revision=self.folder.name))
        for key, value in build_hf_headers().items():
            request.add_unredirected_header(key, value)  # the token is for the hub alone
        response: HTTPResponse = urlopen(request, timeout=_ANSWER_SECONDS)
        return response

    def size(self, names: Iterable[str]) -> int | None:
        """The bytes of these files together, if the hub tells them."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        def ask(name: str) -> int | None:
            url = hf_hub_url(self.repo, name, revision=self.folder.name)
            return get_hf_file_metadata(url, timeout=_ANSWER_SECONDS).size

        try:
            with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
                sizes = list(pool.map(ask, names))
        except Exception:  # the client's errors differ between its versions
            return None
        return None if None in sizes else sum(filter(None, sizes))

    def lacks(self, what: str) -> InspanError:
        fix = f"To use it as it is, serve the folder {self.folder}."
        return InspanError(Cause.MODEL_NOT_FOUND, f"The cached copy has no {what}.", fix)

    def _download(self, name: str) -> None:
        from huggingface_hub import hf_hub_download  # slow to import, and folders need none of it

        commit, cache = self.folder.name, self.folder.parents[2]
        try:
            hf_hub_download(
                self.repo, name, revision=commit, cache_dir=cache, etag_timeout=_ANSWER_SECONDS
            )
        except Exception as error:  # the client raises its HTTP library's errors and its own
            if self.listed is not None or _http_status(error) != 404:
                raise _explain(f"{name} of {self.repo}", error) from None


def current_snapshot(repo: str, revision: str | None, cache: str | None) -> Snapshot:
    """The commit that the hub has under that revision now."""
    home, ref = _home(repo, cache), revision or "main"
    if _COMMIT.fullmatch(ref) and (known := Snapshot.at(repo, home / "snapshots" / ref)).listed:
        return known
    try:
        commit, names = _ask(repo, ref)
    except Exception as error:
        name = f"{repo} at revision {revision}" if revision else repo
        raise _explain(f"{name} is not a folder, and", error) from None
    with contextlib.suppress(OSError):  # a cache may be read-only
        if names is not None:
            write_whole(home / _LISTINGS / quote(ref, safe="") / commit, msgspec.json.encode(names))
        if ref != commit and ".." not in ref:  # or `hf cache prune` takes it for a stray
            write_whole(home / "refs" / ref, commit.encode())
    folder = home / "snapshots" / commit
    return Snapshot(repo, folder, frozenset(names)) if names else Snapshot.at(repo, folder)


def cached_snapshots(repo: str, revision: str | None, cache: str | None) -> list[Snapshot]:
    """Those that the revision has named, the latest first. They fetch nothing."""
    home, ref = _home(repo, cache), revision or "main"
    commits = [ref]
    with contextlib.suppress(OSError, ValueError):
        commits.append((home / "refs" / ref).read_text().strip())
    with contextlib.suppress(OSError):
        listings = (home / _LISTINGS / quote(ref, safe="")).iterdir()
        commits += [path.name for path in sorted(listings, key=os.path.getmtime, reverse=True)]
    folders = [home / "snapshots" / c for c in dict.fromkeys(commits) if _COMMIT.fullmatch(c)]
    return [Snapshot.at(repo, folder, is_online=False) for folder in folders if folder.is_dir()]


def snapshot_folder(repo: str, commit: str, cache: str | None) -> Path:
    return _home(repo, cache) / "snapshots" / commit


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def _ask(repo: str, ref: str) -> tuple[str, list[str] | None]:
    """Mirrors may serve a commit's files and fail to list them."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, model_info

    try:
        info = model_info(repo, revision=None if ref == "main" else ref, timeout=_ANSWER_SECONDS)
        commit, names = info.sha, [file.rfilename for file in info.siblings or []] or None
    except Exception as error:
        if not _http_status(error):
            raise
        url = hf_hub_url(repo, "config.json", revision=ref)
        commit, names = get_hf_file_metadata(url, timeout=_ANSWER_SECONDS).commit_hash, None
    if not commit or not _COMMIT.fullmatch(commit):
        raise ValueError("the answer names no commit")
    return commit, names


def _home(repo: str, cache: str | None) -> Path:
    from huggingface_hub import constants

    top = os.path.abspath(os.path.expanduser(cache or constants.HF_HUB_CACHE))
    return Path(top, f"models--{repo.replace('/', '--')}")


@contextlib.contextmanager
def _bars(are_shown: bool) -> Iterator[None]:
    from huggingface_hub import constants
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    hides = not are_shown and constants.HF_HUB_DISABLE_PROGRESS_BARS is None
    if hides:
        disable_progress_bars("huggingface_hub")
    try:
        yield
    finally:
        if hides:
            enable_progress_bars("huggingface_hub")


def _explain(subject: str, error: Exception) -> HubError:
    status = _http_status(error)
    if status in (401, 403):
        seen = f"{subject} was refused by the hub (HTTP {status})."
        fix = "Check the name. For a gated or private model, get access to it and set HF_TOKEN."
    elif status == 404:
        seen = f"{subject} is not on the hub (HTTP 404)."
        fix = "Check the spelling of the name and of --revision."
    else:
        reason = f"HTTP {status}" if status else str(error).strip().partition("\n")[0].rstrip(".")
        seen = f"{subject} could not be downloaded: {reason or type(error).__name__}."
        fix = "Check the name, the network, HF_HUB_OFFLINE and the free disk space."
    # A bad name and a full disk come without a status too.
    is_down = (status or 0) >= 429 or isinstance(error, ConnectionError | TimeoutError)
    is_down |= any(kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__) and not status
    return HubError(Cause.HUB_UNREACHABLE if is_down else Cause.MODEL_NOT_FOUND, seen, fix)


def _http_status(error: BaseException | None) -> int | None:
    """The client reports a 403 as a connection problem, and keeps the status in the cause."""
    while error is not None:
        status: int | None = getattr(getattr(error, "response", None), "status_code", None)
        if status:
            return status
        error = error.__cause__
    return None
