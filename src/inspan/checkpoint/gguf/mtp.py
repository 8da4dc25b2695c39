"""An mtp-*.gguf: the MTP head that llama.cpp's converter may keep apart from its model."""

import contextlib
from pathlib import Path

from inspan.checkpoint.config import Size
from inspan.checkpoint.gguf.architectures import ARCHITECTURES
from inspan.checkpoint.gguf.architectures.common import Keys
from inspan.checkpoint.gguf.header import Header, read_header, title
from inspan.checkpoint.gguf.sets import files_near, heads_among
from inspan.checkpoint.tensors import Tensors
from inspan.core.errors import InspanError


def can_take_head(model: Header) -> bool:
    keys = _keys(model)
    known = ARCHITECTURES.get(keys.architecture)
    return bool(known and known.mtp_names) and not keys("nextn_predict_layers", int, 0)


def head_beside(path: Path, model: Header) -> Header | None:
    """A folder may hold the files of many models, so its metadata must name this one."""
    for found in files_near(path, heads_among) if can_take_head(model) else ():
        with contextlib.suppress(InspanError):
            head = read_header(found)
            if _identity(head) == _identity(model) and _layer_tensors(head):
                return head
    return None


def with_head(model: Header, head: Header) -> Header:
    """As if they were one file. The head's copies of the vocabulary's matrices are left out."""
    keys = _keys(head)
    counts = {
        f"{keys.architecture}.{key}": keys(key, int, 0)
        for key in ("block_count", "nextn_predict_layers")
    }
    tensors = model.tensors | _layer_tensors(head)
    return model._replace(metadata=model.metadata.changed(**counts), tensors=tensors)


def _keys(header: Header) -> Keys:
    return Keys(header, header.metadata.get("general.architecture", str))


def _identity(header: Header) -> tuple[object, ...]:
    keys = _keys(header)
    return title(header.metadata), keys.architecture, keys.layers, keys("embedding_length", Size)


def _layer_tensors(head: Header) -> Tensors:
    prefix = f"blk.{_keys(head).layers}."
    return {name: tensor for name, tensor in head.tensors.items() if name.startswith(prefix)}
