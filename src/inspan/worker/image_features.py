"""Running the tower once for each image, and keeping its features until they are all used."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from inspan.core.step import StepPlan
from inspan.core.vision import Image
from inspan.kernels.paged_cache import Rows
from inspan.worker.transfer import upload


class ImageFeatures:
    def __init__(self, tower: Callable[[Image], Tensor], place: torch.device) -> None:
        self._tower = tower
        self._place = place
        self._held: dict[int, list[tuple[Image, Tensor]]] = {}  # by slot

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
            offset, end = int(rows.first_tokens[row]) - start, start + count
            for image, features in self._held.pop(slot):
                low, high = image.features_before(start), image.features_before(end)
                tokens += (offset + image.position_of(index) for index in range(low, high))
                parts.append(features[low:high])
                if end < image.stop:
                    self._held[slot] = [(image, features)]
        if not tokens:
            return None
        return upload([np.array(tokens, np.int32)], self._place)[0], torch.cat(parts)
