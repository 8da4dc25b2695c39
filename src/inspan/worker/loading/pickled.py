"""Where each tensor lies in a pytorch_model.bin."""

import pickle
from pathlib import Path

import torch

from inspan.checkpoint.archive import CONVERT, storage_spans
from inspan.checkpoint.files import damaged
from inspan.checkpoint.tensors import StoredTensor, Tensors
from inspan.worker.loading.files import TYPES

_TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()} | {
    torch.float8_e4m3fn: "F8_E4M3",
    torch.uint8: "U8",
}


def read_pickled(path: Path) -> Tensors:
    """Runs none of the file's code. It is mapped only for its addresses, and no value is read."""
    spans = storage_spans(path)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        fix = "Use a safetensors copy of the model."
        raise damaged(path, "holds more than tensors, so loading it could run code", fix) from None
    except Exception as error:  # a broken pickle can raise anything
        raise damaged(path, f"cannot be read by PyTorch: {error}") from None
    if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
        raise damaged(path, "is not a plain table of named tensors", CONVERT)

    tensors = {name: tensor for name, tensor in content.items() if tensor.numel()}
    storages = {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}
    mapped_at = min(storages, default=0) - min(spans, default=0)
    if {address - mapped_at for address in storages} != spans.keys():
        raise damaged(path, "holds values that belong to no tensor", CONVERT)
    return {
        name: StoredTensor(
            path,
            _TYPE_NAMES.get(tensor.dtype, str(tensor.dtype)),
            tuple(tensor.shape),
            tensor.data_ptr() - mapped_at,
            tensor.nbytes,
            tuple(stride * tensor.itemsize for stride in tensor.stride()),
        )
        for name, tensor in tensors.items()
    }
