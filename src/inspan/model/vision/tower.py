"""What is the same for every tower: cutting pixels into patches, cores and memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from inspan.core.model.spec import ModelSpec
from inspan.core.model.vision import Image
from inspan.model.vision.attention import MOST_SCORES
from inspan.model.vision.encoder import CHUNK
from inspan.model.vision.layers import Parts


class Tower(ABC):
    def __init__(self, model: ModelSpec, parts: Parts, threads: int) -> None:
        self._spec = parts.spec
        self._output_size = model.hidden_size * parts.spec.features_per_token
        self._dtype = parts.dtype
        self._device = parts.weights.device
        self._threads = threads
        self._load(model, parts)

    @abstractmethod
    def _load(self, model: ModelSpec, parts: Parts) -> None: ...

    @abstractmethod
    def _features(self, patches: Tensor) -> Tensor:
        """From [rows, columns, 3 × patch size²] to [tokens, each one's features]."""

    def __call__(self, image: Image) -> Tensor:
        """The embeddings of the image's tokens, row after row. It never waits for the device."""
        with _at_least(self._threads):
            return self._features(self._patches(image))

    def blank_image(self) -> Image:
        """For warming up: as small as the tower takes."""
        spec = self._spec
        side = 1 if spec.rope_theta else spec.side // spec.merge
        pixels = b"\1\1\1" * (side * spec.token_size) ** 2
        return Image(start=0, rows=side, columns=side, digest=b"", pixels=pixels)

    def working_bytes(self, max_length: int) -> int:
        """No less than a call takes, for any image of up to so many tokens."""
        spec, value = self._spec, self._dtype.itemsize
        tokens = min(spec.most_tokens, max_length)
        patches = tokens * spec.merge**2
        chunk = min(patches, CHUNK)
        of_patch = 3 * spec.patch_size**2 * (6 + value) + spec.hidden_size * (8 + 4 * value)
        if spec.deepstack:  # a norm of the whole stream, while the heads are held
            of_patch += 8 * spec.hidden_size
        of_chunk_row = 3 * spec.width * value + 24 * spec.hidden_size
        scores = 12 * min(chunk * patches, MOST_SCORES)
        features = 3 * tokens * self._output_size * value
        return patches * of_patch + chunk * of_chunk_row + scores + features

    def _patches(self, image: Image) -> Tensor:
        size, merge = self._spec.patch_size, self._spec.merge
        is_gpu = self._device.type != "cpu"
        staged = torch.empty(len(image.pixels), dtype=torch.uint8, pin_memory=is_gpu)
        staged.numpy()[:] = np.frombuffer(image.pixels, np.uint8)
        pixels = staged.to(self._device, non_blocking=True)
        pixels = pixels.view(image.rows * merge, size, image.columns * merge, size, 3)
        patches = pixels.permute(0, 2, 4, 1, 3).contiguous().float()
        for channel, mean, spread in zip(patches.unbind(2), image.mean, image.spread, strict=True):
            channel.sub_(mean).div_(spread)
        return patches.flatten(2).to(self._dtype)

    def _blocks(self, grid: Tensor) -> Tensor:
        """From [rows, columns, hidden] to [tokens, the patches of each, hidden]."""
        (rows, columns, hidden), merge = grid.shape, self._spec.merge
        split = grid.reshape(rows // merge, merge, columns // merge, merge, hidden)
        return split.transpose(1, 2).reshape(-1, merge**2, hidden)


@contextmanager
def _at_least(threads: int) -> Iterator[None]:
    """PyTorch has one thread while the C kernels serve. Theirs are idle during a tower's turn."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, threads))
    try:
        yield
    finally:
        torch.set_num_threads(before)
