"""What a LoRA adapter needs to know of a product in order to add to it."""

from dataclasses import dataclass

from inspan.kernels.linear.low_rank import LowRank
from inspan.model.sharding import Cut


@dataclass(eq=False)
class Projection:
    """A block declares it, and a worker that serves adapters gives it `low_rank` after loading."""

    layer: int | None
    parts: dict[str, Cut]  # each one's rows
    inputs: Cut
    low_rank: LowRank | None = None

    @property
    def keys(self) -> set[tuple[int | None, str]]:
        return {(self.layer, part) for part in self.parts}

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(rows.size for rows in self.parts.values())
