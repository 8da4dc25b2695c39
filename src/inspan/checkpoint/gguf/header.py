"""Reading a GGUF file's header: its metadata, and where each tensor lies."""

import contextlib
import math
import mmap
import os
import re
import struct
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.files import damaged, read_bytes, require_size
from inspan.checkpoint.ggml import BLOCKS, TYPE_NAMES
from inspan.checkpoint.gguf.rope import ROPE_DIVISORS
from inspan.checkpoint.gguf.sets import MAGIC, parts
from inspan.checkpoint.tensors import StoredTensor, Tensors
from inspan.core.errors import Cause, InspanError

_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
_NUMBERS = {
    0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d",
}  # fmt: skip
_LENGTH = struct.Struct("<Q")
# Far above any model's, so that a damaged count cannot ask for gigabytes.
_MOST_HEADER_BYTES = 128 << 20
_MOST_ENTRIES = 1 << 22
_MOST_DIMENSIONS = 4
_FIRST_BYTES = 1 << 20


class Header(NamedTuple):
    metadata: Config
    tensors: Tensors  # under the file's own names
    longs: Tensors  # where the metadata's lists of 64-bit integers lie, by their keys


def read_set(first: Path) -> Header:
    """The first file has the metadata, and any file may have tensors."""
    metadata, tensors, longs = read_header(first)
    names = parts(first.name)
    count = metadata.get("split.count", int, 0) or 1
    if count != len(names):
        raise damaged(
            first,
            f"is one of {count} parts, and its name says {len(names)}",
            "Give the files their names back, as in model-00001-of-00003.gguf.",
        )
    for name in names[1:]:
        tensors |= read_header(first.with_name(name)).tensors
    if (expected := metadata.get("split.tensors.count", int, 0)) not in (0, len(tensors)):
        problem = f"and its other parts have {len(tensors)} of {expected} tensors"
        raise damaged(first, problem, "Download the whole set again.")
    return Header(metadata, tensors, longs)


def read_header(path: Path) -> Header:
    if not read_bytes(path, limit=64).startswith(MAGIC):
        raise damaged(path, "is not a GGUF file")
    length = min(path.stat().st_size, _MOST_HEADER_BYTES)
    with path.open("rb") as file, mmap.mmap(file.fileno(), length, prot=mmap.PROT_READ) as data:
        try:
            return _Reader(path, data).header()
        except (struct.error, OverflowError):
            raise damaged(path, "is cut short, or has a broken header") from None


def title(metadata: Config) -> str:
    """What a model's files have in common, however each one's converter spelled it."""
    return re.sub(r"[\W_]", "", metadata.get("general.name", str, "").lower())


def write_stand_in(path: Path, size: int, read: Callable[[int], bytes]) -> None:
    """A sparse file of that size, with the header that `read` gives and no weights."""
    data = b""
    with path.open("wb") as file:
        file.truncate(size)
        while len(data) < _MOST_HEADER_BYTES and (more := read(max(len(data), _FIRST_BYTES))):
            data += more
            if not data.startswith(MAGIC):
                break
            with contextlib.suppress(struct.error, OverflowError):
                tensors = _Reader(path, data).header().tensors
                if divisors := tensors.get(ROPE_DIVISORS):  # the only values that a config needs
                    ones = struct.pack("<f", 1) * min(divisors.size // 4, _FIRST_BYTES)
                    os.pwrite(file.fileno(), ones, divisors.offset)
                break
        file.write(data)


class _Reader:
    def __init__(self, path: Path, data: mmap.mmap | bytes) -> None:
        self._path = path
        self._data = data
        self._position = len(MAGIC)
        self._longs: Tensors = {}

    def header(self) -> Header:
        if (version := self._number("I")) not in _VERSIONS:
            kind = f"version {version}" if version & 0xFFFF else "the big-endian kind"
            raise InspanError(
                Cause.MODEL_UNSUPPORTED,
                f"{self._path} is {kind} of GGUF, which Inspan does not read.",
                "Use a little-endian file of version 2 or 3.",
            )
        tensor_count, value_count = self._count(), self._count()
        values = {(key := self._string()): self._value(key) for _ in range(value_count)}
        metadata = Config(self._path, values)
        listed = [self._tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", Size, 32)
        data_start = self._position + -self._position % alignment
        tensors: Tensors = {}
        end, before = 0, "its header"
        for name, tensor in sorted(listed, key=lambda entry: entry[1].offset):
            own = f"{name[:80]!r} ({tensor.dtype})"
            if name in tensors:
                raise damaged(self._path, f"has {own} twice")
            # Nothing but a gap shows that a type or a shape has become a smaller one.
            if tensor.offset != end + -end % alignment:
                raise damaged(self._path, f"has a gap or an overlap between {before} and {own}")
            end, before = tensor.offset + tensor.size, own
            tensors[name] = replace(tensor, offset=data_start + tensor.offset)
        if tensors:
            require_size(self._path, data_start + end)
        return Header(metadata, tensors, self._longs)

    def _tensor(self) -> tuple[str, StoredTensor]:
        name = self._string()
        if not 0 < (dimensions := self._number("I")) <= _MOST_DIMENSIONS:
            raise damaged(self._path, f"gives {name[:80]!r} {dimensions} dimensions")
        shape = self._numbers("Q", dimensions)[::-1]
        number, offset = self._number("I"), self._number("Q")
        dtype = TYPE_NAMES.get(number, f"number {number}")
        if dtype not in BLOCKS:
            raise InspanError(
                Cause.DTYPE_UNSUPPORTED,
                f"{name[:80]} in {self._path} has the type {dtype}, which Inspan does not run.",
                f"Use a file whose types are among {', '.join(BLOCKS)}, such as a Q4_K_M.",
            )
        block = BLOCKS[dtype]
        if shape[-1] % block.values or not all(shape):
            problem = f"gives {name[:80]!r} the shape {list(shape)}, which {dtype} cannot have"
            raise damaged(self._path, problem)
        size = math.prod(shape) // block.values * block.bytes
        return name, StoredTensor(self._path, dtype, shape, offset, size)

    def _value(self, key: str) -> Any:
        kind = self._number("I")
        if kind == _ARRAY:
            kind, count = self._number("I"), self._count()
            if _NUMBERS.get(kind) in ("Q", "q"):
                self._longs[key] = StoredTensor(
                    self._path, "I64", (count,), self._position, 8 * count
                )
            return self._values(kind, count)
        (value,) = self._values(kind, 1)
        # What the writer meant: 0.6, and not the 0.60000002 that 32 bits make of it.
        return float(f"{value:.7g}") if _NUMBERS.get(kind) == "f" else value

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            raise damaged(self._path, f"has a value of the unknown kind {kind} in its header")
        return list(self._numbers(_NUMBERS[kind], count))

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        """Nearly all of a header's time is spent here, on the vocabulary."""
        data, end, length_at = self._data, self._position, _LENGTH.unpack_from
        strings = []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + length_at(data, end)[0]
            strings.append(data[start:end].decode(errors="replace"))
        if end > len(data):
            raise OverflowError
        self._position = end
        return strings

    def _count(self) -> int:
        if (count := self._number("Q")) > _MOST_ENTRIES:
            raise damaged(self._path, f"claims {count:,} entries in its header")
        return count

    def _number(self, code: str) -> int:
        number: int = self._numbers(code, 1)[0]
        return number

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        numbers = layout.unpack_from(self._data, self._position)
        self._position += layout.size
        return numbers
