"""Which part of a model a rank holds. Shares may be uneven, so any number of ranks works."""

from dataclasses import dataclass
from typing import NamedTuple

from inspan.core.model.spec import AttentionSpec, DeltaNetSpec, ExpertsSpec, MambaSpec
from inspan.core.protocol.cuts import deal
from inspan.kernels.toolchain import ceil_div

_WIDTH_UNITS = (256, 128, 64, 32, 16, 1)  # the widest that serves: tiles and blocks stay whole
_LEAST_UNITS_A_RANK = 4  # with fewer, shares would be too uneven


class Cut(NamedTuple):
    """Indices `start` to `stop` of a dimension that has `whole`."""

    whole: int
    start: int
    stop: int

    @classmethod
    def all_of(cls, size: int) -> "Cut":
        return cls(size, 0, size)

    @property
    def size(self) -> int:
        return self.stop - self.start

    def times(self, factor: int) -> "Cut":
        return Cut(self.whole * factor, self.start * factor, self.stop * factor)

    def within(self, whole: int, offset: int) -> "Cut":
        """The same indices, where its dimension is the run from `offset` of a longer one."""
        return Cut(whole, offset + self.start, offset + self.stop)


def share(count: int, index: int, among: int) -> Cut:
    """The first shares are the larger ones."""
    return Cut(count, ceil_div(count * index, among), ceil_div(count * (index + 1), among))


@dataclass(frozen=True)
class Shard:
    """Member `rank` of the `ranks` that split each layer of pipeline stage `stage`."""

    rank: int = 0
    ranks: int = 1
    stage: int = 0
    stages: int = 1
    whole_experts: bool = False
    shares: tuple[int, ...] = ()  # of those ranks, unless they are even
    stage_layers: tuple[int, ...] = ()  # how many each stage has, unless they are even
    whole_embedding: bool = False  # which saves a sum over the ranks

    @property
    def leads(self) -> bool:
        """Whether it is the one that adds what must be added once: biases and the residual."""
        return self.rank == 0

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def layers(self, count: int) -> range:
        edges = deal(count, self.stage_layers or (1,) * self.stages)
        return range(edges[self.stage], edges[self.stage + 1])

    def part(self, count: int) -> Cut:
        """Its share of so many equal things."""
        edges = deal(count, self.shares or (1,) * self.ranks)
        return Cut(count, edges[self.rank], edges[self.rank + 1])

    def heads(self, spec: AttentionSpec) -> tuple[Cut, Cut]:
        """Query heads and KV heads. Where ranks outnumber KV heads, several hold the same one."""
        group = spec.heads // spec.kv_heads
        if self.ranks <= spec.kv_heads:
            kv_heads = self.part(spec.kv_heads)
            return kv_heads.times(group), kv_heads
        kv_head = self.rank * spec.kv_heads // self.ranks
        holders = share(self.ranks, kv_head, spec.kv_heads)
        own = share(group, self.rank - holders.start, holders.size)
        queries = Cut(spec.heads, kv_head * group + own.start, kv_head * group + own.stop)
        return queries, Cut(spec.kv_heads, kv_head, kv_head + bool(own.size))

    def delta_heads(self, spec: DeltaNetSpec) -> tuple[Cut, Cut]:
        """Key heads and value heads. Where ranks outnumber key heads, some hold none."""
        key_heads = self.part(spec.key_heads)
        return key_heads, key_heads.times(spec.value_heads // spec.key_heads)

    def mamba_heads(self, spec: MambaSpec) -> tuple[Cut, Cut]:
        """Groups and heads. Where ranks outnumber groups, some hold none."""
        groups = self.part(spec.groups)
        return groups, groups.times(spec.heads // spec.groups)

    def width(self, width: int) -> Cut:
        least = self.ranks * _LEAST_UNITS_A_RANK
        unit = next((u for u in _WIDTH_UNITS if width % u == 0 and width // u >= least), 1)
        return self.part(width // unit).times(unit)

    def experts(self, spec: ExpertsSpec) -> tuple[Cut, Cut]:
        """The experts that it holds, and its part of the width of each."""
        if self.whole_experts and spec.count >= self.ranks:
            return self.part(spec.count), Cut.all_of(spec.width)
        return Cut.all_of(spec.count), self.width(spec.width)

    def vocabulary(self, size: int) -> Cut:
        """In whole runs of 16 rows, so the last may reach past the end."""
        if len(set(self.shares)) > 1 and size >= 16 * self.ranks:
            return self.part(ceil_div(size, 16)).times(16)._replace(whole=size)
        each = size if self.ranks == 1 else ceil_div(size, self.ranks * 16) * 16
        return Cut(size, self.rank * each, (self.rank + 1) * each)
