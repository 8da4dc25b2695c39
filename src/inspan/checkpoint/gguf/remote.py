"""A GGUF model on the hub: its header before its weights, and its other files after them."""

import contextlib
import tempfile
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path

from inspan.checkpoint.gguf import GgufCheckpoint
from inspan.checkpoint.gguf.header import write_stand_in
from inspan.checkpoint.gguf.sets import Among, folders_near, heads_among, parts, towers_among
from inspan.checkpoint.hub import Snapshot
from inspan.core.errors import InspanError
from inspan.core.settings import Settings


def fetch_companions(snapshot: Snapshot, path: Path, settings: Settings) -> None:
    """The mmproj and MTP files of a GGUF model on the hub, if it has them and they will be used."""
    towers, heads = (_names_near(snapshot, path, among) for among in (towers_among, heads_among))
    checkpoint = GgufCheckpoint(path)
    if towers and settings.max_images and checkpoint.lacks_tower:
        snapshot.fetch(towers[:1], shows_bars=True)
    if heads and settings.speculation and checkpoint.lacks_head:
        with contextlib.suppress(InspanError):  # the model runs without it
            snapshot.fetch(heads[:1], shows_bars=True)


def _names_near(snapshot: Snapshot, path: Path, among: Among) -> list[str]:
    folders = [
        folder.relative_to(snapshot.folder)
        for folder in folders_near(path)
        if folder.is_relative_to(snapshot.folder)
    ]
    names = [Path(name) for name in snapshot.names()]
    return [
        str(folder / own)
        for folder in folders
        for own in among(name.name for name in names if name.parent == folder)
    ]


@contextlib.contextmanager
def without_weights(snapshot: Snapshot, path: Path) -> Iterator[Path | None]:
    """A stand-in with the headers of a GGUF model on the hub, or None if they do not come."""
    within = path.parent.relative_to(snapshot.folder)
    with tempfile.TemporaryDirectory(prefix="inspan-") as folder:
        try:
            have_come = all(
                _copy_header(snapshot, within / name, folder) for name in parts(path.name)
            )
            for head in _names_near(snapshot, path, heads_among)[:1]:  # or `mtp` would be refused
                with contextlib.suppress(InspanError):
                    _copy_header(snapshot, Path(head), folder)
            yield Path(folder, path.name) if have_come else None
        except InspanError as error:
            seen = error.seen.replace(folder, str(snapshot.repo / within))
            raise InspanError(error.cause, seen, error.fix) from None


def _copy_header(snapshot: Snapshot, file: Path, folder: str) -> bool:
    try:
        with snapshot.open(str(file)) as stream:
            if size := stream.length:
                write_stand_in(Path(folder, file.name), size, stream.read)
            return bool(size)
    except (OSError, HTTPException):  # the download will say why, if it fails too
        return False
