"""Loading single matrices in this process."""

from pathlib import Path

import torch

from inspan.checkpoint.config import Config
from inspan.checkpoint.quantisation import check_matrices, read_scheme
from inspan.checkpoint.weight_files import find_tensors
from inspan.kernels.packed.layout import Packed, ordered, unpacked
from inspan.model.weights import Weights
from inspan.worker.loading.checkpoint import CheckpointWeights
from tests.loading.writers import save
from tests.parity.support import DEVICE

NAMES = {name: name for name in ("a", "b", "c", "head")} | {
    "embedding": "model.embed_tokens",
    "gate": "{expert}.gate",
    "up": "{expert}.up",
    "key": "attention.k_proj",
    "value": "attention.v_proj",
}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 0.05


def scheme_of(config, asked=None):
    return read_scheme(Config(Path("config.json"), {"quantization_config": config}), asked)


def weights_of(tensors, scheme=None):
    check_matrices(scheme, tensors)
    source = CheckpointWeights(Path("model"), tensors, NAMES, scheme)
    return Weights(source, torch.float32, torch.device(DEVICE))


def saved(folder, modules):
    save(folder, {f"{name}.{key}": t for name, own in modules.items() for key, t in own.items()})
    return find_tensors(folder)


def values_of(matrix, columns):
    """What it does to each input, on the CPU."""
    if not isinstance(matrix, Packed):
        return matrix.cpu()
    assert matrix.shape[-1] % 32 == 0
    assert matrix.packing.block in (0, 32, 64, 128, 256)
    order = None if matrix.order is None else matrix.order.cpu()
    return unpacked(matrix).cpu() @ ordered(torch.eye(columns), order).T
