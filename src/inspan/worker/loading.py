"""Where weights come from: a checkpoint's files, or a random generator."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from inspan.checkpoint.files import damaged
from inspan.checkpoint.tensors import FLOAT_TYPES, StoredTensor, find_tensors
from inspan.core.errors import Cause, InspanError
from inspan.model.weights import Kind

_STAGING_BYTES = 32 << 20


class CheckpointWeights:
    """Reads through one small buffer. Mapping the files would count them all as resident."""

    def __init__(
        self, folder: Path, names: Mapping[str, str], on_bytes: Callable[[int], None]
    ) -> None:
        self._folder = folder
        self._names = names
        self._on_bytes = on_bytes
        self._unread = find_tensors(folder)
        self._staging = torch.empty(_STAGING_BYTES, dtype=torch.uint8)

    @property
    def unused(self) -> list[str]:
        """Stored tensors that nothing asked for, less those that exporters save needlessly."""
        needless = (f"{self._names['head']}.weight", "rotary_emb.inv_freq")
        return [name for name in self._unread if not name.endswith(needless)]

    def fill(self, destination: Tensor, part: str, layer: int | None, kind: Kind) -> None:
        stored = self._take(f"{self._names[part].format(layer=layer)}.{kind}", destination.shape)
        dtype: torch.dtype = getattr(torch, FLOAT_TYPES[stored.dtype])
        with stored.path.open("rb") as file:
            file.seek(stored.offset)
            for chunk in destination.view(-1).split(_STAGING_BYTES // dtype.itemsize):
                staged = self._staging[: len(chunk) * dtype.itemsize]
                if file.readinto(staged.numpy().data) != len(staged):
                    raise damaged(stored.path, "became shorter while it was being read")
                chunk.copy_(staged.view(dtype))
                self._on_bytes(chunk.nbytes)

    def _take(self, name: str, shape: torch.Size) -> StoredTensor:
        fix = "Check that config.json and the weights are of the same model."
        stored = self._unread.pop(name, None)
        if stored is None:
            raise damaged(self._folder, f"has no tensor {name}", fix)
        if stored.dtype not in FLOAT_TYPES:
            raise InspanError(
                Cause.DTYPE_UNSUPPORTED,
                f"{name} in {stored.path} has the type {stored.dtype}.",
                "Use the model's 16-bit checkpoint.",
            )
        if stored.shape != tuple(shape):
            problem = f"holds {name} as {list(stored.shape)}, where the config needs {list(shape)}"
            raise damaged(stored.path, problem, fix)
        return stored


class RandomWeights:
    """For --load-format dummy. Not zeros, on which a GPU runs misleadingly fast."""

    def __init__(self, seed: int, device: torch.device, on_bytes: Callable[[int], None]) -> None:
        self._generator = torch.Generator(device).manual_seed(seed)
        self._on_bytes = on_bytes

    def fill(self, destination: Tensor, part: str, layer: int | None, kind: Kind) -> None:
        mean = 1.0 if part.endswith("norm") else 0.0
        destination.normal_(mean, 0.02, generator=self._generator)
        self._on_bytes(destination.nbytes)


class WeightCounter:
    """Adds up what a decoder asks for, when it is built on the meta device."""

    def __init__(self) -> None:
        self.bytes = 0

    def fill(self, destination: Tensor, part: str, layer: int | None, kind: Kind) -> None:
        self.bytes += destination.nbytes
