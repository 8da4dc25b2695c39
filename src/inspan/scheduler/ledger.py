"""The name of each finished page of a pool, in memory that outlives the engine.

A name is written once every rank has ended the step that filled the page, and is erased before any
step that reuses the page is sent. So whenever the engine and its workers are killed, each name is
true. Half of a name matches nothing.
"""

import mmap
import struct
import time

_NAME_BYTES = 32
_NO_NAME = bytes(_NAME_BYTES)
_DATE = struct.Struct("<Q")
_ROW = struct.Struct(f"<{_NAME_BYTES}sQ")
_EXTENT = struct.Struct("<Q")  # no page from this one on has a name, so the rest is never touched
Entry = tuple[int, bytes, int]  # a page, its name, and its date or 0


def ledger_bytes(pages: int) -> int:
    return _place(pages)


class Ledger:
    def __init__(self, memory: mmap.mmap | bytearray) -> None:
        self._memory = memory
        self._extent = 0

    def read(self) -> list[Entry]:
        """The pages that have a name. This comes first, and once no other engine writes."""
        (self._extent,) = _EXTENT.unpack_from(self._memory)
        rows = _ROW.iter_unpack(self._memory[_place(0) : _place(self._extent)])
        return [(page, name, date) for page, (name, date) in enumerate(rows) if name != _NO_NAME]

    def write(self, page: int, name: bytes) -> None:
        if page >= self._extent:
            self._extent = page + 1
            _EXTENT.pack_into(self._memory, 0, self._extent)
        _ROW.pack_into(self._memory, _place(page), name, 0)

    def date(self, page: int) -> None:
        _DATE.pack_into(self._memory, _place(page) + _NAME_BYTES, time.monotonic_ns())

    def erase(self, page: int) -> None:
        _ROW.pack_into(self._memory, _place(page), _NO_NAME, 0)

    def clear(self) -> None:
        end = _place(*_EXTENT.unpack_from(self._memory))
        self._memory[_place(0) : end] = bytes(end - _place(0))


def _place(page: int) -> int:
    return _EXTENT.size + page * _ROW.size
