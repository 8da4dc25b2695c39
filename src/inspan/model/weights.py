"""How layers ask for their weights, knowing nothing of files or of a family's names."""

from collections.abc import Mapping, Sequence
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
    expert: int | None = None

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
        tensor = torch.empty(_shape(parts, columns), dtype=self.dtype, device=self.device)
        self._fill(tensor, parts, columns, kind, None)
        return tensor

    def by_expert(self, experts: Cut, parts: Mapping[str, int | Cut], columns: int | Cut) -> Tensor:
        """[experts, rows, columns], with each expert's parts stacked."""
        shape = (experts.size, *_shape(parts, [columns]))
        tensor = torch.empty(shape, dtype=self.dtype, device=self.device)
        for expert, own in enumerate(tensor, experts.start):
            self._fill(own, parts, [columns], "weight", expert)
        return tensor

    def _fill(
        self,
        tensor: Tensor,
        parts: Mapping[str, int | Cut],
        columns: Sequence[int | Cut],
        kind: Kind,
        expert: int | None,
    ) -> None:
        cuts = list(map(_as_cut, parts.values()))
        for part, cut, rows in zip(parts, cuts, tensor.split([c.size for c in cuts]), strict=True):
            stored = Cut(cut.whole, min(cut.start, cut.whole), min(cut.stop, cut.whole))
            piece = Piece(part, self.layer, kind, (stored, *map(_as_cut, columns)), expert)
            self.source.fill(rows[: stored.size], piece)
            if stored.size < cut.size and not tensor.is_meta:
                rows[stored.size :].zero_()


def _shape(parts: Mapping[str, int | Cut], columns: Sequence[int | Cut]) -> list[int]:
    rows = sum(_as_cut(size).size for size in parts.values())
    return [rows, *(_as_cut(size).size for size in columns)]


def _as_cut(size: int | Cut) -> Cut:
    return size if isinstance(size, Cut) else Cut.all_of(size)
