"""Tile choices that were measured on this card, in place of those of the kernels' tables."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from inspan.core.cache import cache_folder, write_whole

Tile = tuple[int, ...] | None
_Table = TypeVar("_Table", bound=Callable[..., Any])
_FORMAT = "tiles-v1"

measured: dict[str, Tile] = {}
_lookups: dict[str, list[Tile]] | None = None


def tunable(name: str, candidates: Callable[..., Iterable[Tile]]) -> Callable[[_Table], _Table]:
    """For a kernel's tile table. `candidates` takes the same arguments, and lists what to try.

    Users' files hold `name` and the arguments, so neither may change.
    A measured tile is used only while it is among them, so an old file cannot break a new kernel.
    """

    def decorate(table: Any) -> Any:
        @functools.cache
        def options(*arguments: int) -> tuple[str, dict[Tile, Tile]]:
            key = " ".join(map(str, [name, *arguments]))
            return key, {tile: tile for tile in [table(*arguments), *candidates(*arguments)]}

        @functools.wraps(table)
        def look_up(*arguments: int) -> Tile:
            key, tiles = options(*arguments)
            if _lookups is not None:
                _lookups[key] = list(tiles)
            default = next(iter(tiles))
            return tiles.get(measured.get(key, default), default)

        return look_up

    return decorate


@contextlib.contextmanager
def recording_lookups() -> Iterator[dict[str, list[Tile]]]:
    """Yields the keys that are looked up, each with its default tile and then its candidates."""
    global _lookups
    _lookups = {}
    try:
        yield _lookups
    finally:
        _lookups = None


def file_for(card: str) -> Path:
    """`card` names the GPU and the compiler."""
    return cache_folder() / _FORMAT / f"{hashlib.sha256(card.encode()).hexdigest()[:16]}.json"


def load(path: Path, notify: Callable[[str], None]) -> None:
    try:
        measured.update(msgspec.json.decode(path.read_bytes(), type=dict[str, Tile]))
    except FileNotFoundError:
        return
    except (OSError, msgspec.DecodeError) as error:
        notify(f"Not using the tiles in {path}: {error}. Run `inspan bench --tune` again.")
    else:
        notify(f"Using {len(measured)} measured tiles from {path}.")


def save(path: Path) -> None:
    tiles = {key: tile and list(tile) for key, tile in measured.items()}
    write_whole(path, msgspec.json.encode(tiles))
