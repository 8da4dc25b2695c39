"""The GPU code inside a library: clang's offload bundles, and CUDA's fat binaries."""

import contextlib
import io
import mmap
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import zstandard
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

_HIP_SECTION = ".hip_fatbin"
_CUDA_SECTION = ".nv_fatbin"
_PLAIN = b"__CLANG_OFFLOAD_BUNDLE__"
_BUNDLE = re.compile(re.escape(_PLAIN) + rb"|CCOB[\x01-\x09]\x00[\x00\x01]\x00")
# For each version of a compressed bundle: its header's size, and the format of its total size.
_COMPRESSED_HEADERS = {1: (20, None), 2: (24, "<I"), 3: (32, "<Q")}
_ZLIB = 0
_TARGET = re.compile(rb"-(gfx[\w-]+|amdgcnspirv)(?::\w+[+-])*$")
_FATBIN = struct.pack("<IH", 0xBA55ED50, 1)
_FATBIN_KINDS = {1: "compute", 2: "sm"}
_PIECE = 1 << 16  # holds any bundle's list of entries
_HOSTCALL = b"hidden_hostcall_buffer"


class UnreadableLibrary(Exception):
    """The message says why, and follows the file's name."""


def read_targets(path: Path) -> list[str]:
    """Empty if the file has no GPU code."""
    found: set[str] = set()
    with _mapped(path) as (data, sections):
        if section := sections.get(_HIP_SECTION):
            for pieces in _bundles(data, section):
                found.update(_hip_targets(next(pieces, b"")))
            if not found:
                raise UnreadableLibrary("keeps its GPU code in an unknown format")
        if section := sections.get(_CUDA_SECTION):
            found.update(_cuda_targets(data, section))
    return sorted(found, key=lambda target: (len(target), target))


def needs_hostcall(path: Path) -> bool:
    """Whether any kernel calls back to the host. This reads all the code, so it is slow."""
    with _mapped(path) as (data, sections):
        for pieces in _bundles(data, sections.get(_HIP_SECTION, range(0))):
            tail = b""
            for piece in pieces:
                if _HOSTCALL in tail + piece:
                    return True
                tail = piece[-len(_HOSTCALL) :]
    return False


@contextlib.contextmanager
def _mapped(path: Path) -> Iterator[tuple[mmap.mmap, dict[str, range]]]:
    try:
        with path.open("rb") as file:
            sections = _code_sections(file)
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                if any(section.stop > len(data) for section in sections.values()):
                    raise UnreadableLibrary("is cut short")
                yield data, sections
    except OSError as error:
        raise UnreadableLibrary(f"cannot be read: {error.strerror}") from None
    except (ELFError, OverflowError, ValueError, struct.error, zlib.error, zstandard.ZstdError):
        raise UnreadableLibrary("is damaged, or is not an ELF library") from None


def _code_sections(file: io.BufferedReader) -> dict[str, range]:
    elf = ELFFile(file)
    sections = {}
    for name in (_HIP_SECTION, _CUDA_SECTION):
        if (section := elf.get_section_by_name(name)) is not None:
            if section["sh_type"] == "SHT_NOBITS":
                raise UnreadableLibrary("keeps its GPU code in separate .kpack files")
            sections[name] = range(section["sh_offset"], section["sh_offset"] + section["sh_size"])
    return sections


def _bundles(data: mmap.mmap, section: range) -> Iterator[Iterator[bytes]]:
    """Each bundle's contents, in pieces that are unpacked only when asked for."""
    place = section.start
    while magic := _BUNDLE.search(data, place, section.stop):
        start = magic.start()
        if magic[0] == _PLAIN:
            entries = _entries(data[start : start + _PIECE])
            place = start + max([len(_PLAIN), *(end for _, end in entries)])
            yield _pieces(data, start, place)
            continue
        version, method = struct.unpack_from("<HH", data, start + 4)
        if version not in _COMPRESSED_HEADERS:
            raise UnreadableLibrary(f"has a compressed bundle of the unknown version {version}")
        header, size_format = _COMPRESSED_HEADERS[version]
        size = struct.unpack_from(size_format, data, start + 8)[0] if size_format else 0
        place = start + max(size, header)
        packed = _pieces(data, start + header, start + size if size else section.stop)
        yield _unpacked(packed, method)


def _pieces(data: mmap.mmap, start: int, end: int) -> Iterator[bytes]:
    end = min(end, len(data))
    return (data[at : min(at + _PIECE, end)] for at in range(start, end, _PIECE))


def _unpacked(packed: Iterator[bytes], method: int) -> Iterator[bytes]:
    zstd = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    unpacker = zlib.decompressobj() if method == _ZLIB else zstd.decompressobj()
    for piece in packed:
        if contents := unpacker.decompress(piece):
            yield contents
        if unpacker.eof:
            return
    raise UnreadableLibrary("is cut short")


def _entries(head: bytes) -> Iterator[tuple[bytes, int]]:
    """Each entry's id, and where its code ends."""
    (count,) = struct.unpack_from("<Q", head, len(_PLAIN))
    place = len(_PLAIN) + 8
    for _ in range(count):
        offset, size, id_size = struct.unpack_from("<3Q", head, place)
        place += 24 + id_size
        yield head[place - id_size : place], offset + size


def _hip_targets(head: bytes) -> Iterator[str]:
    for id_, _ in _entries(head):
        if target := _TARGET.search(id_):
            yield target[1].decode()


def _cuda_targets(data: mmap.mmap, section: range) -> Iterator[str]:
    place = section.start
    while (start := data.find(_FATBIN, place, section.stop)) >= 0:
        header, size = struct.unpack_from("<HQ", data, start + len(_FATBIN))
        entry = start + header
        place = max(entry + size, start + len(_FATBIN))
        while entry < place:
            kind, _, entry_header, entry_size = struct.unpack_from("<HHIQ", data, entry)
            if not entry_header:
                raise ValueError("an entry with no header")
            if kind in _FATBIN_KINDS:
                yield f"{_FATBIN_KINDS[kind]}_{struct.unpack_from('<I', data, entry + 28)[0]}"
            entry += entry_header + entry_size
