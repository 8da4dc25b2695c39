"""Tables of n-grams, which stay in the checkpoint's files.

The page cache keeps as much of one as there is memory for, once for all ranks and across restarts.
"""

import itertools
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from inspan.checkpoint.files import damaged
from inspan.checkpoint.ggml import BLOCKS
from inspan.checkpoint.tensors import StoredTensor, Tensors
from inspan.core.errors import Cause, InspanError
from inspan.core.model.spec import NgramsSpec
from inspan.kernels.packed.layout import unpacked
from inspan.model.ngram_table import Longs, NgramTable
from inspan.worker.loading import ggml
from inspan.worker.loading.files import CPU, TYPES, Files
from inspan.worker.loading.formats import read_scale

_SAME_MODEL = "Check that config.json and the weights are of the same model."
_FEW_ROWS = 512  # for which a system call each costs less than waking threads
_THREADS = 32  # which only wait for the disk
_CHECK_SECONDS = 1.0
_RANDOM_ROWS = 4093


class StoredRows:
    """The rows of some tensors, as if they lay one after the other."""

    def __init__(self, shards: list[StoredTensor]) -> None:
        self._row_bytes = shards[0].size // shards[0].shape[0]
        self._starts = np.cumsum([0, *(shard.shape[0] for shard in shards)])
        self._files = {path: path.open("rb", buffering=0) for path in {one.path for one in shards}}
        self._stamps, self._next_check = self._stamps_now(), 0.0
        maps = {
            path: mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            for path, file in self._files.items()
        }
        for whole in maps.values():
            whole.madvise(mmap.MADV_RANDOM)  # or each row would bring megabytes along
        self._shards = [(maps[shard.path], shard.offset, shard.size) for shard in shards]
        self._threads = ThreadPoolExecutor(_THREADS)

    def __del__(self) -> None:
        for file in getattr(self, "_files", {}).values():
            file.close()

    def read(self, rows: Longs) -> NDArray[np.uint8]:
        """Either way, the reads that go to the disk are under way together."""
        self._require_unchanged()
        shards = np.searchsorted(self._starts, rows, side="right") - 1
        read = self._read_few if len(rows) <= _FEW_ROWS else self._read_many
        return read(shards, rows - self._starts[shards])

    def _read_few(self, shards: Longs, rows: Longs) -> NDArray[np.uint8]:
        size, places = self._row_bytes, []
        for shard, row in zip(shards.tolist(), rows.tolist(), strict=True):
            whole, offset, _ = self._shards[shard]
            places.append((whole, start := offset + row * size))
            lead = start % mmap.PAGESIZE
            whole.madvise(mmap.MADV_WILLNEED, start - lead, lead + size)
        data = bytearray().join(whole[start : start + size] for whole, start in places)
        return np.frombuffer(data, np.uint8).reshape(-1, size)

    def _read_many(self, shards: Longs, rows: Longs) -> NDArray[np.uint8]:
        out, order = np.empty((len(rows), self._row_bytes), np.uint8), shards.argsort()

        def take(own: Longs) -> None:
            whole, offset, size = self._shards[shards[own[0]]]
            table = np.frombuffer(whole, np.uint8, size, offset).reshape(-1, self._row_bytes)
            out[own] = table.take(rows[own], axis=0)

        list(self._threads.map(take, np.split(order, np.flatnonzero(np.diff(shards[order])) + 1)))
        return out

    def _stamps_now(self) -> dict[Path, tuple[int, int]]:
        stats = {path: os.fstat(file.fileno()) for path, file in self._files.items()}
        return {path: (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}

    def _require_unchanged(self) -> None:
        """A file that is deleted or replaced stays as it was for those that hold it."""
        if (now := time.monotonic()) >= self._next_check:
            for path, stamp in self._stamps_now().items():
                if stamp != self._stamps[path]:
                    problem = "was written to while its n-gram table was being served"
                    raise damaged(path, problem, "Start the server again.")
            self._next_check = now + _CHECK_SECONDS


def stored_table(path: Path, own: Tensors, module: str, spec: NgramsSpec) -> NgramTable:
    """`own` are the module's tensors, by their names within it. The hashes are as stored."""
    files = Files()

    def tensor(name: str) -> StoredTensor:
        if name not in own:
            raise damaged(path, f"has no tensor {name} in {module}", _SAME_MODEL)
        return own[name]

    def longs(name: str, count: int) -> Longs:
        if (stored := tensor(name)).dtype != "I64" or stored.shape != (count,):
            raise damaged(stored.path, f"needs {count} integers in {module}.{name}", _SAME_MODEL)
        return files.read(stored, CPU).numpy()

    later = itertools.takewhile(own.__contains__, (f"shard_{n}" for n in itertools.count(1)))
    shards = [shard for shard in map(tensor, ["shard_0", *later]) if shard.size]
    sizes, offsets = (
        longs(f"ngram_heads_{name}", spec.heads) for name in ("vocab_sizes", "offsets")
    )
    kind, *others = {shard.dtype for shard in shards} or {"F32"}
    has_own_scales = any(name.startswith("shard_") and "." in name for name in own)
    if others or has_own_scales or kind not in (*BLOCKS, "F8_E4M3"):
        raise InspanError(
            Cause.DTYPE_UNSUPPORTED,
            f"The n-gram table {module} in {path} is quantised in a way that Inspan does not read.",
            "Use a checkpoint whose table has 16 bits, or fp8 with one scale.",
        )
    rows, width = sum(shard.shape[0] for shard in shards), spec.size // spec.heads
    if any(one.shape[1:] != (width,) or one.steps[0] * one.shape[0] != one.size for one in shards):
        raise damaged(path, f"needs rows of {width} values in {module}", _SAME_MODEL)
    if sizes.min() < 1 or offsets.min() < 0 or (sizes > rows - offsets).any():
        raise damaged(path, f"has hashes that lead past the {rows:,} rows of {module}", _SAME_MODEL)
    multipliers, read = longs("layer_multipliers", spec.order), StoredRows(shards).read
    if kind in ggml.TYPES:
        return NgramTable(
            multipliers, sizes, offsets, lambda rows: _floats(kind, read(rows)), torch.float32
        )
    dtype, scale = TYPES[kind], 1.0
    if kind == "F8_E4M3":
        dtype = torch.float8_e4m3fn
        scale = read_scale(files, tensor("weight_scale"), f"{module}.weight_scale")
    return NgramTable(multipliers, sizes, offsets, read, dtype, scale)


def _floats(kind: str, rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """From the bytes of a GGML type to those of float32."""
    blocks = torch.from_numpy(rows).view(len(rows), -1, BLOCKS[kind].bytes)
    return unpacked(ggml.as_matrix(kind, blocks)).contiguous().view(torch.uint8).numpy()


def random_table(spec: NgramsSpec, seed: int, spread: float) -> NgramTable:
    """A small one, in memory."""
    random = np.random.default_rng(seed)
    values = random.normal(0, spread, (spec.heads * _RANDOM_ROWS, spec.size // spec.heads))
    table = values.astype(np.float16).view(np.uint8)
    sizes, offsets = np.full(spec.heads, _RANDOM_ROWS), np.arange(spec.heads) * _RANDOM_ROWS
    multipliers = random.integers(1, 2**31, spec.order)
    return NgramTable(multipliers, sizes, offsets, table.__getitem__, torch.float16)
