"""Latent attention's kv_b, from the two tensors that llama.cpp's converter makes of it."""

from dataclasses import replace

import torch
from torch import Tensor

from inspan.checkpoint.quantisation import StoredMatrix
from inspan.checkpoint.tensors import FLOAT_TYPES, StoredTensor
from inspan.model.sharding import Cut
from inspan.worker.loading.files import Files
from inspan.worker.loading.formats import stored_quantised
from inspan.worker.loading.packing import fill_quantised


def fill_by_head(destination: Tensor, files: Files, stored: StoredTensor, rows: Cut) -> None:
    """The rows are those of whole heads."""
    assert stored.by_head
    keys, values = stored.by_head
    count, _, key_size = keys.shape
    each = rows.whole // count
    heads = Cut(count, rows.start // each, rows.stop // each)
    own = destination.view(heads.size, each, -1)
    own[:, :key_size] = _read(files, keys, heads, destination).mT
    own[:, key_size:] = _read(files, values, heads, destination)


def _read(files: Files, stack: StoredTensor, heads: Cut, like: Tensor) -> Tensor:
    if stack.dtype in FLOAT_TYPES:
        return files.read(stack, like.device, heads)
    count, rows, columns = stack.shape
    flat = replace(stack, shape=(count * rows, columns))
    source = stored_quantised(files, StoredMatrix(None, flat.shape, flat), "")
    values = like.new_empty(heads.size * rows, columns)
    fill_quantised(values, source, heads.times(rows), Cut.all_of(columns), lambda _: None)
    return torch.unflatten(values, 0, (heads.size, rows))
