"""The name of each finished page of a pool, in memory that outlives the engine.

A name is written once every rank has ended the step that filled the page, and is erased before any
step that reuses the page is sent. So whenever the engine and its workers are killed, each name is
true. Half of a name matches nothing.
"""

import mmap
import struct

_NAME_BYTES = 32
_NO_NAME = bytes(_NAME_BYTES)
_EXTENT = struct.Struct("<Q")  # no page from this one on has a name, so the rest is never touched


def ledger_bytes(pages: int) -> int:
    return _place(pages)


class Ledger:
    def __init__(self, memory: mmap.mmap | bytearray) -> None:
        self._memory = memory
        self._extent = 0

    def read(self) -> list[bytes | None]:
        """By page, as far as any has a name. This comes first, and once no other engine writes."""
        (self._extent,) = _EXTENT.unpack_from(self._memory)
        names = (bytes(self._memory[_place(p) : _place(p + 1)]) for p in range(self._extent))
        return [None if name == _NO_NAME else name for name in names]

    def write(self, page: int, name: bytes) -> None:
        if page >= self._extent:
            self._extent = page + 1
            _EXTENT.pack_into(self._memory, 0, self._extent)
        self._memory[_place(page) : _place(page + 1)] = name

    def erase(self, page: int) -> None:
        self._memory[_place(page) : _place(page + 1)] = _NO_NAME

    def clear(self) -> None:
        end = _place(*_EXTENT.unpack_from(self._memory))
        self._memory[_place(0) : end] = bytes(end - _place(0))


def _place(page: int) -> int:
    return _EXTENT.size + page * _NAME_BYTES
