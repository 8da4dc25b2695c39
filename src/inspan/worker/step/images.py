"""What images change in a step: their tokens' embeddings, rotary positions and sight."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from inspan.core.model.spec import AttentionSpec, ModelSpec
from inspan.core.model.vision import Image
from inspan.core.protocol.step import Admission, StepPlan
from inspan.worker.step.rows import Bucket, Ints, Rows
from inspan.worker.step.transfer import upload


class ImageFeatures:
    """Runs the tower once for each image, and keeps its features until they are all used."""

    def __init__(self, tower: Callable[[Image], Tensor], torch_device: torch.device) -> None:
        self._tower = tower
        self._torch_device = torch_device
        self._held: dict[int, list[tuple[Image, Tensor]]] = {}  # by slot

    def reach(self, plan: StepPlan) -> bool:
        return bool(plan.images or (self._held and not self._held.keys().isdisjoint(plan.slots)))

    def take(self, plan: StepPlan, rows: Rows) -> tuple[Tensor, Tensor] | None:
        """The step's tokens that lie in images, and their features."""
        if not self._held and not plan.images:
            return None
        for admission in plan.admissions:  # the slot's last sequence may have ended in an image
            self._held.pop(admission.slot, None)
        for slot, image in plan.images:
            self._held.setdefault(slot, []).append((image, self._tower(image)))

        tokens: list[int] = []
        parts: list[Tensor] = []
        for row in np.flatnonzero(np.isin(rows.slots, list(self._held))):
            slot, start, count = plan.slots[row], plan.starts[row], plan.counts[row]
            offset, end = int(rows.firsts[row]) - start, start + count
            for image, features in self._held.pop(slot):
                low, high = image.features_before(start), image.features_before(end)
                tokens += (offset + image.position_of(index) for index in range(low, high))
                parts.append(features[low:high])
                if end < image.stop:
                    self._held[slot] = [(image, features)]
        if not tokens:
            return None
        return upload([np.array(tokens, np.int32)], self._torch_device)[0], torch.cat(parts)


class ImagePositions:
    """On a rope with axes an image's tokens lie on a grid, which takes only as many positions as
    its longer side, so the text after it falls behind. In a two-way image all see the last.
    """

    def __init__(self, spec: ModelSpec, slots: int) -> None:
        blocks = (block for layer in spec.layers for block in layer.blocks)
        ropes = (block.rope for block in blocks if isinstance(block, AttentionSpec))
        self._has_axes = bool(spec.vision) and any(rope and rope.axis_pairs for rope in ropes)
        self._is_two_way = bool(spec.vision and spec.vision.is_two_way)
        self._images: list[list[Image]] = [[] for _ in range(slots)]
        self._lags = np.zeros(slots, np.int32)  # after its last image

    def admit(self, admission: Admission) -> None:
        self._images[admission.slot] = admission.images
        self._lags[admission.slot] = sum(map(_saved_positions, admission.images))

    def buffers(self, rows: Rows, bucket: Bucket) -> dict[str, Ints]:
        """Those of a `Step` that this model needs."""
        buffers: dict[str, Ints] = {}
        if self._has_axes:
            shifts = buffers["rope_shifts"] = np.zeros((bucket.tokens, 3), np.int32)
            shifts[: rows.bucket.tokens] = -self._lags[rows.slots].repeat(rows.counts)[:, None]
            for image, tokens, start in self._images_ahead(rows):
                own, saved = shifts[tokens], _saved_positions(image)
                own[: image.stop - start] += saved
                inside = np.arange(max(start, image.start), min(start + len(own), image.stop))
                index = inside - image.start
                grid = np.stack([0 * index, *np.divmod(index, image.columns)], axis=1)
                own[inside - start] += grid - index[:, None]
        if self._is_two_way and bucket.prompts:  # the scheduler puts such an image in one step
            lookahead = buffers["lookahead"] = np.zeros(bucket.tokens, np.int32)
            for image, tokens, start in self._images_ahead(rows):
                own = lookahead[tokens][image.start - start : image.stop - start]
                own[:] = np.arange(len(own))[::-1]
        return buffers

    def _images_ahead(self, rows: Rows) -> Iterator[tuple[Image, slice, int]]:
        """Each that a row has not passed, with that row's tokens and its first position."""
        for row in np.flatnonzero(rows.ahead > 0):
            start, first = int(rows.starts[row]), rows.firsts[row]
            for image in self._images[rows.slots[row]]:
                if image.stop > start:
                    yield image, slice(first, first + rows.counts[row]), start


def _saved_positions(image: Image) -> int:
    return image.rows * image.columns - max(image.rows, image.columns)
