"""What images change for attention: their tokens' rotary positions, and how far those see."""

import numpy as np

from inspan.core.step import Admission
from inspan.core.vision import Image
from inspan.kernels.paged_cache import Ints, Rows


class GridPositions:
    """Positions along time, height and width, which for text are all the same.

    An image takes only as many as its longer side, so the text after it falls behind.
    """

    def __init__(self, slots: int) -> None:
        self._tables: dict[int, Ints] = {}  # by slot, up to the end of its last image
        self._table_ends = np.zeros(slots, np.int32)
        self._lags = np.zeros(slots, np.int32)  # from there on

    def admit(self, admission: Admission) -> None:
        slot, images = admission.slot, admission.images
        end, lag = images[-1].stop if images else 0, 0
        table = np.arange(end, dtype=np.int32)[:, None].repeat(3, axis=1)
        for image in images:
            grid = np.indices((1, image.rows, image.columns)).reshape(3, -1).T
            table[image.start : image.stop] = table[image.start] + grid
            saved = len(grid) - max(image.rows, image.columns)
            table[image.stop :] -= saved
            lag += saved
        self._tables[slot], self._table_ends[slot], self._lags[slot] = table, end, lag

    def of(self, rows: Rows, slots: Ints, positions: Ints, padded_size: int) -> Ints:
        """[tokens, 3]. `slots` and `positions` have an entry for each token."""
        out = np.zeros((padded_size, 3), np.int32)
        out[: len(slots)] = (positions - self._lags[slots])[:, None]
        for row in np.flatnonzero(rows.starts < self._table_ends[rows.slots]):
            part = self._tables[rows.slots[row]][rows.starts[row] :][: rows.counts[row]]
            out[rows.first_tokens[row] :][: len(part)] = part
        return out


class TwoWaySpans:
    """The tokens of an image all see its last one. The scheduler puts them in one step."""

    def __init__(self, slots: int) -> None:
        self._images: list[list[Image]] = [[] for _ in range(slots)]

    def admit(self, admission: Admission) -> None:
        self._images[admission.slot] = admission.images

    def visible_ends(self, rows: Rows, positions: Ints) -> Ints:
        """For each token, the position after the last that it sees."""
        ends, first_tokens = positions + 1, rows.first_tokens
        for row in range(rows.decoding, len(rows.slots)):
            start, own = rows.starts[row], ends[first_tokens[row] :][: rows.counts[row]]
            for image in self._images[rows.slots[row]]:
                if image.start >= start:
                    own[image.start - start : image.stop - start] = image.stop
        return ends
