"""How layers ask for their weights, knowing nothing of files or of a family's names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from inspan.model.sharding import Cut, Shard

Kind = Literal["weight", "bias"]


class Piece(NamedTuple):
    """This rank's part of one stored tensor."""

    part: str
    layer: int | None
    kind: Kind
    cuts: tuple[Cut, ...]  # one for each dimension

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return tuple(cut.whole for cut in self.cuts)


class WeightSource(Protocol):
    def fill(self, destination: Tensor, piece: Piece) -> None: ...


@dataclass(frozen=True)
class Weights:
    source: WeightSource
    dtype: torch.dtype
    device: torch.device
    shard: Shard = Shard()  # noqa: RUF009 (it is frozen)
    layer: int | None = None

    def stacked(
        self, parts: Mapping[str, int | Cut], *columns: int | Cut, kind: Kind = "weight"
    ) -> Tensor:
        """One tensor with each part's rows in turn, filled in place so that nothing is copied.

        Rows that a cut has past the end of its tensor are zero.
        """
        row_cuts, column_cuts = list(map(_as_cut, parts.values())), list(map(_as_cut, columns))
        heights, widths = [cut.size for cut in row_cuts], [cut.size for cut in column_cuts]
        tensor = torch.empty(sum(heights), *widths, dtype=self.dtype, device=self.device)
        for part, cut, rows in zip(parts, row_cuts, tensor.split(heights), strict=True):
            stored = Cut(cut.whole, min(cut.start, cut.whole), min(cut.stop, cut.whole))
            piece = Piece(part, self.layer, kind, (stored, *column_cuts))
            self.source.fill(rows[: stored.size], piece)
            if stored.size < cut.size and not tensor.is_meta:
                rows[stored.size :].zero_()
        return tensor


def _as_cut(size: int | Cut) -> Cut:
    return size if isinstance(size, Cut) else Cut.all_of(size)
