"""Reading any box of a stored tensor, however it is strided."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from inspan.checkpoint.files import damaged
from inspan.checkpoint.tensors import FLOAT_TYPES, StoredTensor, TiledHeads
from inspan.model.sharding import Cut

TYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.uint8,
    "I8": torch.uint8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
CPU = torch.device("cpu")
_STAGING_BYTES = 8 << 20
_PINNED_BYTES = 64 << 20
_READERS = 8  # one core cannot copy from the file cache as fast as a card's bus takes it
_LEAST_SHARE_BYTES = 2 << 20
_LEAST_SKIP_BYTES = 8 << 10  # reading a shorter gap takes less time than one more call


class Files:
    """Reads through one small buffer. Mapping the files would count them all as resident."""

    def __init__(self) -> None:
        self._staging = torch.empty(_STAGING_BYTES, dtype=torch.uint8)
        self._is_pinned = False
        self._readers = ThreadPoolExecutor(min(_READERS, len(os.sched_getaffinity(0))), "reader")

    def read(self, stored: StoredTensor, device: torch.device, *cuts: Cut) -> Tensor:
        """In its own type. Dimensions after the `cuts` are read whole."""
        cuts = (*cuts, *map(Cut.all_of, stored.shape[len(cuts) :]))
        out = torch.empty([cut.size for cut in cuts], dtype=TYPES[stored.dtype], device=device)
        self.read_into(out, stored, cuts)
        return out

    def are_equal(self, one: StoredTensor, other: StoredTensor) -> bool:
        if one == other:
            return True
        if one.shape != other.shape or not FLOAT_TYPES.keys() >= {one.dtype, other.dtype}:
            return False
        rows = one.shape[0]
        step = max(1, rows * _STAGING_BYTES // (4 * math.prod(one.shape)))
        cuts = (Cut(rows, start, min(start + step, rows)) for start in range(0, rows, step))
        return all(
            torch.equal(self.read(one, CPU, cut), self.read(other, CPU, cut)) for cut in cuts
        )

    def read_into(
        self,
        destination: Tensor,
        stored: StoredTensor,
        cuts: Sequence[Cut],
        on_bytes: Callable[[int], None] = lambda _: None,
    ) -> None:
        if stored.tiled and destination.numel():
            self._read_tiled(destination, replace(stored, tiled=None), stored.tiled, cuts)
            on_bytes(destination.nbytes)
            return
        dtype, steps = TYPES[stored.dtype], stored.steps
        offset = stored.offset + sum(c.start * step for c, step in zip(cuts, steps, strict=True))
        if not cuts:
            destination, steps = destination[None], (dtype.itemsize,)
        as_stored = sorted(range(len(steps)), key=lambda dimension: -steps[dimension])
        destination = destination.permute(as_stored)
        step, *inner = (steps[dimension] for dimension in as_stored)
        last = sum((size - 1) * s for size, s in zip(destination.shape[1:], inner, strict=True))
        row_bytes = last + dtype.itemsize
        pitch = step if step - row_bytes < _LEAST_SKIP_BYTES else row_bytes
        strides = [size // dtype.itemsize for size in (pitch, *inner)]
        # HIP pins a pageable source anew for every large copy.
        pins = self._is_pinned or destination.is_cuda
        if row_bytes > len(self._staging) or pins != self._is_pinned:
            size = max(row_bytes, len(self._staging), pins * _PINNED_BYTES)
            self._staging = torch.empty(size, dtype=torch.uint8, pin_memory=pins)
            self._is_pinned = pins

        with stored.path.open("rb", buffering=0) as file:
            for chunk in destination.split(len(self._staging) // max(pitch, row_bytes) or 1):
                staged = self._staging[: (len(chunk) - 1) * pitch + row_bytes]
                runs = 1 if pitch == step else len(chunk)
                for index, run in enumerate(staged.numpy().reshape(runs, -1)):
                    if not self._read_run(run.data, file.fileno(), offset + index * step):
                        raise damaged(stored.path, "became shorter while it was being read")
                chunk.copy_(staged.to(chunk.device).view(dtype).as_strided(chunk.shape, strides))
                offset += len(chunk) * step
                on_bytes(chunk.nbytes)

    def _read_run(self, buffer: memoryview, descriptor: int, offset: int) -> bool:
        share = max(-(-len(buffer) // _READERS), _LEAST_SHARE_BYTES)
        if len(buffer) <= share:
            return _read_into(buffer, descriptor, offset)

        def read_share(start: int) -> bool:
            return _read_into(buffer[start:][:share], descriptor, offset + start)

        return all(self._readers.map(read_share, range(0, len(buffer), share)))

    def _read_tiled(
        self, destination: Tensor, stored: StoredTensor, tiled: TiledHeads, cuts: Sequence[Cut]
    ) -> None:
        rows, *others = cuts
        if tiled.dimension:  # a head's columns lie all over the file, so they are read together
            whole = untiled(self.read(stored, destination.device, rows), tiled)
            destination.copy_(whole[:, others[0].start : others[0].stop])
            return
        runs = list(tiled.runs(rows.start, rows.stop))
        for part, run in zip(destination.split(list(map(len, runs))), runs, strict=True):
            self.read_into(part, stored, (Cut(rows.whole, run.start, run.stop), *others))


def untiled(columns: Tensor, tiled: TiledHeads) -> Tensor:
    """Whole rows of values, or of anything that each head has the same amount of."""
    heads = torch.unflatten(columns, 1, (tiled.per_key, tiled.key_heads, -1))
    return heads.transpose(1, 2).flatten(1)


def _read_into(buffer: memoryview, descriptor: int, offset: int) -> bool:
    while buffer and (count := os.preadv(descriptor, [buffer], offset)):
        buffer, offset = buffer[count:], offset + count
    return not buffer
