"""LoRA adapters, as the processes pass them on.

The front writes each into a file that has no name, so nothing that happens to the user's files can
change it, and nothing is left behind. The engine and its workers open that through /proc.
"""

import hashlib
import os
import struct
import tempfile
import weakref
from collections.abc import Iterable

import msgspec

from inspan.core.settings import Dtype

_DIGEST_BYTES = 32
_ARRAY = struct.Struct(">BI")  # MessagePack's, so that its items can be written one at a time


class LoraSpec(msgspec.Struct, frozen=True):
    """The room for adapters on each device."""

    slots: int
    rank: int
    parts: tuple[frozenset[str], ...]  # for each layer, those that an adapter may change


class Factors(msgspec.Struct, frozen=True):
    """The matrix that some `parts` of a layer come from gains scale × B × A."""

    layer: int
    parts: list[str]
    rank: int
    scale: float
    dtype: Dtype
    a: memoryview  # [rank, inputs]
    b: memoryview  # [outputs, rank]


class Adapter(msgspec.Struct, frozen=True, weakref=True):
    """Its file lasts as long as this object does in the process that made it."""

    digest: bytes  # of all that decides its results
    path: str


def write_adapter(count: int, factors: Iterable[Factors]) -> Adapter:
    digest = hashlib.sha256()
    with tempfile.TemporaryFile() as file:
        file.write(_ARRAY.pack(0xDD, count))
        for encoded in map(msgspec.msgpack.encode, factors):
            digest.update(encoded)
            file.write(encoded)
        file.write(digest.digest())
        file.flush()
        return _holding(os.dup(file.fileno()), digest.digest())


def reopen_adapter(theirs: Adapter) -> Adapter:
    """For this process to hold. Raises OSError if the other has let go of it."""
    descriptor = os.open(theirs.path, os.O_RDONLY | os.O_NONBLOCK)
    own = _holding(descriptor, theirs.digest)
    end = os.fstat(descriptor).st_size - _DIGEST_BYTES
    if os.pread(descriptor, _DIGEST_BYTES, end) != theirs.digest:
        raise FileNotFoundError(f"{theirs.path} is another file by now")
    return own


def read_factors(content: memoryview) -> list[Factors]:
    """As views of an adapter's file."""
    return msgspec.msgpack.decode(content[:-_DIGEST_BYTES], type=list[Factors])


def _holding(descriptor: int, digest: bytes) -> Adapter:
    adapter = Adapter(digest, f"/proc/{os.getpid()}/fd/{descriptor}")
    weakref.finalize(adapter, os.close, descriptor)
    return adapter
