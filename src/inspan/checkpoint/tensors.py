"""Where each tensor lies in a folder's safetensors files.

Only headers are read, and without torch, so that a damaged file is named before loading starts.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from inspan.checkpoint.files import damaged, read_bytes, read_json
from inspan.core.errors import Cause, InspanError
from inspan.core.settings import DTYPE_BYTES, Dtype

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
FLOAT_TYPES: dict[str, Dtype] = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_Size = Annotated[int, msgspec.Meta(ge=0)]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int


def weight_files(folder: Path) -> list[str]:
    """The names of the files that hold the weights, whether or not they are there yet."""
    index = folder / INDEX_FILE
    if not index.exists():
        return [SINGLE_FILE]
    try:
        weight_map = msgspec.convert(read_json(index).get("weight_map"), dict[str, str])
    except msgspec.ValidationError:
        raise damaged(index, "has no weight_map from tensor names to files") from None
    return sorted(set(weight_map.values()))


def find_tensors(folder: Path) -> dict[str, StoredTensor]:
    names = weight_files(folder)
    if names == [SINGLE_FILE] and not (folder / SINGLE_FILE).exists():
        raise InspanError(
            Cause.MODEL_NOT_FOUND,
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}.",
            "Use a safetensors copy of the model, or --load-format dummy for random weights.",
        )
    return {name: tensor for file in names for name, tensor in read_header(folder / file).items()}


def read_header(path: Path) -> dict[str, StoredTensor]:
    header_size = int.from_bytes(read_bytes(path, limit=64)[:_LENGTH_BYTES], "little")
    data_start = _LENGTH_BYTES + header_size
    if header_size > _MAX_HEADER_BYTES:
        raise damaged(path, "is not a safetensors file")
    _require_size(path, data_start)
    try:
        header = msgspec.json.decode(read_bytes(path, data_start)[_LENGTH_BYTES:], type=dict)
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _HeaderEntry])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise damaged(path, f"has a broken header: {error}") from None
    tensors = {}
    for name, entry in entries.items():
        begin, end = entry.data_offsets
        dtype = FLOAT_TYPES.get(entry.dtype)
        if dtype and end - begin != math.prod(entry.shape) * DTYPE_BYTES[dtype]:
            raise damaged(path, f"gives {name!r} a size that does not fit its shape")
        tensors[name] = StoredTensor(
            path, entry.dtype, entry.shape, data_start + begin, end - begin
        )
    _require_size(path, max((t.offset + t.size for t in tensors.values()), default=0))
    return tensors


def _require_size(path: Path, needed: int) -> None:
    size = path.stat().st_size
    if size < needed:
        raise damaged(path, f"is cut short: it has {size:,} of {needed:,} bytes")
