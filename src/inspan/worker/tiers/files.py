"""A rank's pages of one pool on disk. No torch. docs/cache-tiers.md has the format.

Nothing is synced or locked. A checksum covers a page's name and bytes and all that they depend on,
so whatever happens to the files, a page is either right or refused.
"""

import contextlib
import errno
import os
import re
import shutil
import struct
import zlib
from pathlib import Path

from inspan.core.protocol.tiers import DISK_ENTRY_BYTES

VERSION = 1
_ENTRY = struct.Struct("<32sQI")  # a name, a date and a checksum
_FOLDER = re.compile(r"kv-v\d+-[0-9a-f]{32}")
_FREE_SHARE = 0.01  # of the disk, that is left to others
_BLOCK_BYTES = 512
assert _ENTRY.size == DISK_ENTRY_BYTES


class PageFiles:
    """Every method may raise OSError. `most_bytes` is for all of `root`."""

    def __init__(
        self, root: Path, most_bytes: int, binding: str, stem: str, pages: int, page_bytes: int
    ) -> None:
        self._root = root
        self._most_bytes = most_bytes
        self._folder = _folder_of(root, binding)
        self._page_bytes = page_bytes
        self._seed = zlib.crc32(f"{self._folder.name}/{stem}".encode())
        root.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        with contextlib.ExitStack() as opened:
            folder = _open_private(str(self._folder), os.O_RDONLY | os.O_DIRECTORY, 0o700)
            try:
                flags, files = os.O_RDWR | os.O_CREAT, []
                for suffix, size in ("index", _ENTRY.size), ("pages", page_bytes):
                    files.append(file := _open_private(f"{stem}.{suffix}", flags, 0o600, folder))
                    opened.callback(os.close, file)
                    if os.fstat(file).st_size > pages * size:  # the tier was larger once
                        os.ftruncate(file, pages * size)
            finally:
                os.close(folder)
            opened.pop_all()
        self._index, self._pages = files

    def list(self, distrusts_from: int) -> list[tuple[int, bytes, int]]:
        """Each page with its name and date. Those from that date on, unless 0, are erased."""
        return _list(self._index, distrusts_from)

    def make_room(self, last_page: int) -> None:
        """By removing the folders of other models and layouts, the longest unwritten first."""
        growth = (last_page + 1) * self._page_bytes - os.fstat(self._pages).st_size
        if growth <= 0:
            return
        folders = sorted(_usage(one) for one in self._root.iterdir() if _FOLDER.fullmatch(one.name))
        excess = growth + sum(size for _, size, _ in folders) - self._most_bytes
        for _, size, folder in folders:
            if excess > 0 and folder != self._folder:
                shutil.rmtree(folder, ignore_errors=True)
                excess -= size
        disk = shutil.disk_usage(self._root)
        if disk.free - growth < disk.total * _FREE_SHARE:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def write(self, page: int, name: bytes, date: int, content: memoryview) -> None:
        _write_all(self._pages, content, page * self._page_bytes)
        entry = _ENTRY.pack(name, date, self._checksum(name, content))
        _write_all(self._index, entry, page * _ENTRY.size)

    def read(self, page: int, name: bytes) -> bytes:
        entry = os.pread(self._index, _ENTRY.size, page * _ENTRY.size).ljust(_ENTRY.size, b"\0")
        own_name, _, checksum = _ENTRY.unpack(entry)
        content = os.pread(self._pages, self._page_bytes, page * self._page_bytes)
        found = own_name, len(content), checksum
        if found != (name, self._page_bytes, self._checksum(name, content)):
            raise OSError(errno.EBADMSG, "A page is damaged or cut")
        return content

    def _checksum(self, name: bytes, content: bytes | memoryview) -> int:
        return zlib.crc32(content, zlib.crc32(name, self._seed))


def stem_of(replica: int, rank: int | str, pool: int | str) -> str:
    return f"replica{replica}-rank{rank}-pool{pool}"


def erase_since(root: Path, binding: str, replica: int, date: int) -> None:
    """What a replica wrote on this machine from that date on, as far as the disk allows."""
    for path in _folder_of(root, binding).glob(f"{stem_of(replica, '*', '*')}.index"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            opened.callback(os.close, index := _open_private(str(path), os.O_RDWR, 0o600))
            _list(index, date)


def _folder_of(root: Path, binding: str) -> Path:
    return root / f"kv-v{VERSION}-{binding}"


def _list(index: int, distrusts_from: int) -> list[tuple[int, bytes, int]]:
    entries = os.pread(index, os.fstat(index).st_size, 0)
    whole = entries[: len(entries) - len(entries) % _ENTRY.size]
    listed = []
    for page, (name, date, _) in enumerate(_ENTRY.iter_unpack(whole)):
        if 0 < distrusts_from <= date:
            _write_all(index, bytes(_ENTRY.size), page * _ENTRY.size)
        elif date:
            listed.append((page, name, date))
    return listed


def _open_private(path: str, flags: int, mode: int, folder: int | None = None) -> int:
    """Another user could plant pages in a file of theirs, and read what prompts said."""
    file = os.open(path, flags | os.O_NOFOLLOW, mode, dir_fd=folder)
    try:
        found = os.fstat(file)
        if found.st_uid != os.geteuid():
            raise OSError(errno.EPERM, f"{path} belongs to another user")
        if found.st_mode & 0o077:
            os.fchmod(file, mode)
    except OSError:
        os.close(file)
        raise
    return file


def _write_all(file: int, content: bytes | memoryview, offset: int) -> None:
    rest = memoryview(content)
    while rest:
        rest = rest[os.pwrite(file, rest, offset + len(content) - len(rest)) :]


def _usage(folder: Path) -> tuple[float, int, Path]:
    """When it was last written, and its bytes."""
    files = []
    with contextlib.suppress(OSError):  # another rank may be removing it
        files = [file.lstat() for file in folder.iterdir()]
    written = max((file.st_mtime for file in files), default=0.0)
    return written, sum(file.st_blocks for file in files) * _BLOCK_BYTES, folder
