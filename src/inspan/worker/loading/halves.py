"""A matrix from the two tensors that llama.cpp's converter has made of it."""

from dataclasses import replace

import torch
from torch import Tensor

from inspan.checkpoint.quantisation import StoredMatrix
from inspan.checkpoint.tensors import FLOAT_TYPES, Halves, StoredTensor
from inspan.model.sharding import Cut
from inspan.worker.loading.files import Files
from inspan.worker.loading.formats import stored_quantised
from inspan.worker.loading.packing import fill_quantised


def fill_from_halves(destination: Tensor, files: Files, halves: Halves, rows: Cut) -> None:
    """The rows are those of whole heads."""
    count = halves.first.shape[0]
    each = rows.whole // count
    heads = Cut(count, rows.start // each, rows.stop // each)
    first, second = (_read(files, half, heads, destination) for half in halves[:2])
    both = torch.cat([first.mT if halves.is_transposed else first, second], 1)
    destination.copy_(both.flatten(0, 1))


def _read(files: Files, stack: StoredTensor, heads: Cut, like: Tensor) -> Tensor:
    if stack.dtype in FLOAT_TYPES:
        return files.read(stack, like.device, heads).to(like.dtype)
    count, rows, columns = stack.shape
    flat = replace(stack, shape=(count * rows, columns))
    source = stored_quantised(files, StoredMatrix(None, flat.shape, flat), "")
    values = like.new_empty(heads.size * rows, columns)
    fill_quantised(values, source, heads.times(rows), Cut.all_of(columns), lambda _: None)
    return torch.unflatten(values, 0, (heads.size, rows))
