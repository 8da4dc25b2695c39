"""How layers ask for their weights, knowing nothing of files or of a family's names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

Kind = Literal["weight", "bias"]


class WeightSource(Protocol):
    def fill(self, destination: Tensor, part: str, layer: int | None, kind: Kind) -> None: ...


@dataclass(frozen=True)
class Weights:
    source: WeightSource
    dtype: torch.dtype
    device: torch.device
    layer: int | None = None

    def stacked(self, parts: Mapping[str, int], *columns: int, kind: Kind = "weight") -> Tensor:
        """One tensor with each part's rows in turn, filled in place so that nothing is copied."""
        tensor = torch.empty(sum(parts.values()), *columns, dtype=self.dtype, device=self.device)
        for part, rows in zip(parts, tensor.split(list(parts.values())), strict=True):
            self.source.fill(rows, part, self.layer, kind)
        return tensor
