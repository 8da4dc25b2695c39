"""Where weights come from: a checkpoint's files, or a random generator."""

import os
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from inspan.checkpoint.archive import CONVERT
from inspan.checkpoint.files import damaged
from inspan.checkpoint.tensors import FLOAT_TYPES, StoredTensor, find_tensors
from inspan.core.errors import Cause, InspanError
from inspan.families.common import Family
from inspan.model.sharding import Cut
from inspan.model.weights import Piece, WeightSource
from inspan.worker.loading.pickled import read_pickled

_STAGING_BYTES = 32 << 20


class CheckpointWeights(WeightSource):
    """Reads through one small buffer. Mapping the files would count them all as resident."""

    def __init__(self, folder: Path, family: Family, on_bytes: Callable[[int], None]) -> None:
        self._folder = folder
        self._names = family.weight_names
        self._on_bytes = on_bytes
        self._unread = family.arrange(find_tensors(folder, read_pickled))
        self._staging = torch.empty(_STAGING_BYTES, dtype=torch.uint8)

    @property
    def unused(self) -> list[str]:
        """Stored tensors that nothing asked for, less those that exporters save needlessly."""
        needless = (f"{self._names['head']}.weight", "rotary_emb.inv_freq")
        return [name for name in self._unread if not name.endswith(needless)]

    def fill(self, destination: Tensor, piece: Piece) -> None:
        name = self._names[piece.part].format(layer=piece.layer, expert=piece.expert)
        stored = self._take(f"{name}.{piece.kind}", piece.whole_shape)
        if not destination.numel():
            return
        dtype: torch.dtype = getattr(torch, FLOAT_TYPES[stored.dtype])
        cuts, steps = (*piece.cuts, Cut.all_of(1))[:2], (*stored.steps, dtype.itemsize)[:2]
        if steps[1] != dtype.itemsize:  # it is stored column after column
            destination, cuts, steps = destination.T, cuts[::-1], steps[::-1]
        if steps[1] != dtype.itemsize:
            raise damaged(stored.path, f"holds {name} with gaps between its values", CONVERT)
        rows, columns, row_bytes = cuts[0], cuts[1].times(dtype.itemsize), steps[0]
        offset = stored.offset + rows.start * row_bytes + columns.start
        with stored.path.open("rb", buffering=0) as file:
            for chunk in destination.split(_STAGING_BYTES // columns.size):
                staged = self._staging[: len(chunk) * columns.size]
                runs = 1 if columns.size == row_bytes else len(chunk)
                for index, run in enumerate(staged.numpy().reshape(runs, -1)):
                    if not _read_into(run.data, file.fileno(), offset + index * row_bytes):
                        raise damaged(stored.path, "became shorter while it was being read")
                chunk.copy_(staged.view(dtype).view(chunk.shape))
                offset += len(chunk) * row_bytes
                self._on_bytes(chunk.nbytes)

    def _take(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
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
        if stored.shape != shape:
            problem = f"holds {name} as {list(stored.shape)}, where the config needs {list(shape)}"
            raise damaged(stored.path, problem, fix)
        return stored


def _read_into(buffer: memoryview, descriptor: int, offset: int) -> bool:
    while buffer and (count := os.preadv(descriptor, [buffer], offset)):
        buffer, offset = buffer[count:], offset + count
    return not buffer


class RandomWeights(WeightSource):
    """For --load-format dummy. Not zeros, on which a GPU runs misleadingly fast.

    Each tensor has a seed of its own, so the model is the same however it is sharded.
    """

    def __init__(self, seed: int, device: torch.device, on_bytes: Callable[[int], None]) -> None:
        self._seed = seed
        self._generator = torch.Generator(device)
        self._on_bytes = on_bytes

    def fill(self, destination: Tensor, piece: Piece) -> None:
        self._generator.manual_seed(
            zlib.crc32(repr((self._seed, *piece[:3], piece.expert)).encode())
        )
        is_whole = destination.shape == piece.whole_shape
        whole = destination if is_whole else destination.new_empty(piece.whole_shape)
        whole.normal_(float(piece.part.endswith("norm")), 0.02, generator=self._generator)
        if not is_whole:
            destination.copy_(whole[tuple(slice(cut.start, cut.stop) for cut in piece.cuts)])
        self._on_bytes(destination.nbytes)


class WeightCounter(WeightSource):
    """Adds up what a decoder asks for, when it is built on the meta device."""

    def __init__(self) -> None:
        self.bytes = 0

    def fill(self, destination: Tensor, piece: Piece) -> None:
        self.bytes += destination.nbytes
