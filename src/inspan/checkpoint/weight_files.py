"""Where each tensor lies in a folder's weight files.

Only headers are read, and without torch, so that a damaged file is named before loading starts.
"""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec

from inspan.checkpoint.archive import storage_spans
from inspan.checkpoint.files import damaged, read_bytes, read_json, require_size
from inspan.checkpoint.tensors import StoredTensor, Tensors
from inspan.core.errors import Cause, InspanError

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
PICKLED_INDEX_FILE = "pytorch_model.bin.index.json"
PICKLED_FILE = "pytorch_model.bin"
ENTRY_FILES = (INDEX_FILE, SINGLE_FILE, PICKLED_INDEX_FILE, PICKLED_FILE)
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_Size = Annotated[int, msgspec.Meta(ge=0)]
_WeightMap = Annotated[dict[str, str], msgspec.Meta(min_length=1)]
# A type's name holds its width: BF16, U8, F8_E4M3. A BOOL takes a byte.
_VALUE_BITS = re.compile(r"BOOL|(?:BF|[FIUC])(?P<bits>4|6|8|16|32|64)(?:_E\w+)?")


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


def entry_file(folder: Path) -> str:
    """The weights' file, or the index of their files. Safetensors come first.

    An index with none of its files is often left over from before a conversion.
    """
    here = [name for name in ENTRY_FILES if (folder / name).exists()]
    usable = (name for name in here if any((folder / f).exists() for f in files_of(folder / name)))
    return next(usable, here[0] if here else SINGLE_FILE)


def files_of(entry: Path) -> list[str]:
    """The names of the files that hold the weights, whether or not they are there yet."""
    return sorted(set(_read_weight_map(entry).values())) if _is_index(entry) else [entry.name]


def check_pickled(path: Path) -> Tensors:
    storage_spans(path)
    return {}


def find_tensors(folder: Path, read_pickled: Callable[[Path], Tensors] = check_pickled) -> Tensors:
    """Only torch can list a pickled file's tensors, so by default such a file is just checked."""
    entry = folder / entry_file(folder)
    if not entry.exists():
        raise InspanError(
            Cause.MODEL_NOT_FOUND,
            f"{folder} has no {SINGLE_FILE}, {INDEX_FILE} or {PICKLED_FILE}.",
            "Use a safetensors copy of the model, MODEL:Q4_K_M for one of its GGUF files, "
            "or --load-format dummy for random weights.",
        )
    return read_tensors(entry, read_pickled if entry.name.startswith(PICKLED_FILE) else read_header)


def read_tensors(entry: Path, read: Callable[[Path], Tensors]) -> Tensors:
    """Those of one file, or of all that an index lists."""
    if not _is_index(entry):
        return read(entry)
    weight_map = _read_weight_map(entry)
    return {
        name: tensor
        for file in sorted(set(weight_map.values()))
        for name, tensor in read(entry.parent / file).items()
        if weight_map.get(name, file) == file  # a shard may still hold a tensor's old copy
    }


def read_header(path: Path) -> Tensors:
    header_size = int.from_bytes(read_bytes(path, limit=64)[:_LENGTH_BYTES], "little")
    data_start = _LENGTH_BYTES + header_size
    if header_size > _MAX_HEADER_BYTES:
        raise damaged(path, "is not a safetensors file")
    require_size(path, data_start)
    try:
        header = msgspec.json.decode(read_bytes(path, data_start)[_LENGTH_BYTES:], type=dict)
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _HeaderEntry])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise damaged(path, f"has a broken header: {error}") from None
    tensors = {}
    position = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        begin, end = entry.data_offsets
        if begin != position or end < begin:
            raise damaged(path, f"has a gap or an overlap at {name!r}")
        value_bits = _VALUE_BITS.fullmatch(entry.dtype)
        if not value_bits:
            raise damaged(path, f"gives {name!r} the unknown type {entry.dtype!r}")
        if 8 * (end - begin) != math.prod(entry.shape) * int(value_bits["bits"] or 8):
            raise damaged(path, f"gives {name!r} a size that does not fit its shape")
        tensors[name] = StoredTensor(
            path, entry.dtype, entry.shape, data_start + begin, end - begin
        )
        position = end
    require_size(path, data_start + position)
    if spare := path.stat().st_size - data_start - position:
        raise damaged(path, f"has {spare:,} bytes after its last tensor")
    return tensors


def _is_index(entry: Path) -> bool:
    return entry.suffix == ".json"


def _read_weight_map(index: Path) -> dict[str, str]:
    try:
        weight_map = msgspec.convert(read_json(index).get("weight_map"), _WeightMap)
    except msgspec.ValidationError:
        raise damaged(index, "has no weight_map from tensor names to files") from None
    for file in set(weight_map.values()):
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise damaged(index, f"names a file outside its folder, {file}")
    return dict(weight_map)
