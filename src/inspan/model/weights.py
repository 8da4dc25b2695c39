"""How layers ask for their weights, knowing nothing of files, formats or a family's names."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from inspan.core.model.spec import NgramsSpec
from inspan.kernels.packed.layout import Matrix, Packed
from inspan.model.forms import Form, common_form
from inspan.model.ngram_table import NgramTable
from inspan.model.projection import Projection
from inspan.model.sharding import Cut, Shard

Kind = Literal["weight", "bias"]
Parts = Mapping[str, int | Cut]  # each part's rows, which lie one after the other
_LEAST_KEPT_VALUES = 1 << 20  # each worker loads its own smaller tensors, which blocks may change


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

    @property
    def is_vocabulary(self) -> bool:
        return self.part in ("embedding", "layer_embedding", "head")

    def module(self, names: Mapping[str, str]) -> str:
        """In a family's spelling."""
        return names[self.part].format(layer=self.layer, expert=self.expert)


class WeightSource(Protocol):
    """A source of plain tensors inherits from this, and needs only `fill`."""

    def fill(self, destination: Matrix, piece: Piece) -> None: ...

    def form(self, piece: Piece) -> Form | None:
        """How a matrix is best held, or None for a plain tensor."""
        return None

    def cache_scale(self, part: str, layer: int | None) -> float | None:
        return None

    def ngram_table(self, layer: int, spec: NgramsSpec) -> NgramTable:
        raise NotImplementedError


class WeightMemory(Protocol):
    """Memory that may outlive the worker. `worker/kept.py` describes the methods."""

    def weight(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor: ...

    def host(self, name: str, size: int, is_constant: bool) -> tuple[Tensor, bool]: ...

    def is_filled(self, tensor: Tensor) -> bool: ...


class HostWeights(Protocol):
    """Keeps some matrices in host memory. A block may only hand those to its kernels."""

    def takes(self, layer: int | None, part: str) -> bool: ...

    def hold(
        self, layer: int | None, part: str, matrix: Matrix, fill: Callable[[Matrix], None]
    ) -> Matrix:
        """One like `matrix`, which is hollow, with what `fill` writes to it."""


@dataclass(frozen=True)
class Weights:
    """All is filled in place, so nothing is copied. Rows past the end of a tensor are zero.

    A matrix or a large tensor may have been filled by an earlier worker, and is then read-only. So
    ask `is_loading` of each before changing it in place.
    """

    source: WeightSource
    dtype: torch.dtype
    device: torch.device
    shard: Shard = Shard()  # noqa: RUF009 (it is frozen)
    layer: int | None = None
    shared: dict[Any, Any] = field(default_factory=dict)  # what blocks with one spec make once
    projections: list[Projection] = field(default_factory=list)
    memory: WeightMemory | None = None
    host: HostWeights | None = None
    is_hollow: bool = False  # whether a matrix's planes have only their shapes

    def stacked(self, parts: Parts, *columns: int | Cut, kind: Kind = "weight") -> Tensor:
        """A plain tensor, however it is stored. Its last dimension may stand for several."""
        tensor = self._plain(_rows(parts), *map(_size, columns))
        self._fill(tensor, parts, columns, kind)
        return tensor

    def matrix(self, part: str, rows: int | Cut, columns: int | Cut) -> Matrix:
        """Packed, if it is stored quantised."""
        return self.matrices({part: rows}, columns)[0]

    def matrices(self, parts: Parts, columns: int | Cut) -> list[Matrix]:
        """As few as hold all the parts: neighbours of one form share a matrix."""
        matrices = []
        forms = self._forms(parts, columns)
        for form, names in itertools.groupby(parts, forms.__getitem__):
            own = {name: parts[name] for name in names}
            empty = partial(Weights._empty, form=form, rows=[_rows(own)], columns=_size(columns))
            fill = partial(self._fill, parts=own, columns=[columns], kind="weight")
            matrices.append(self._placed(own, empty, fill))
        return matrices

    def by_expert(self, experts: Cut, parts: Parts, columns: int | Cut) -> Matrix:
        """[experts, rows, columns], with each expert's parts stacked."""
        held = range(experts.start, experts.stop)
        forms = [list(self._forms(parts, columns, expert).values()) for expert in held]

        def empty(weights: Weights) -> Matrix:
            return weights._empty_experts(forms, _rows(parts), _size(columns))

        def fill(matrix: Matrix) -> None:
            for index, expert in enumerate(held):
                self._fill(matrix[index], parts, [columns], "weight", expert)

        return self._placed(parts, empty, fill)

    def biases_by_expert(self, experts: Cut, parts: Parts) -> Tensor:
        """[experts, rows]."""
        tensor = self._plain(experts.size, _rows(parts))
        for expert, own in enumerate(tensor, experts.start):
            self._fill(own, parts, [], "bias", expert)
        return tensor

    def projection(self, parts: Parts, columns: int | Cut) -> Projection:
        """Declares a product that a LoRA adapter can add to."""
        rows = {part: _stored(size) for part, size in parts.items()}
        self.projections.append(Projection(self.layer, rows, _stored(columns)))
        return self.projections[-1]

    def cache_scale(self, part: Literal["key", "value"]) -> float | None:
        """What the checkpoint divides them by for an fp8 cache, if it says."""
        return self.source.cache_scale(part, self.layer)

    def is_loading(self, matrix: Matrix) -> bool:
        """Whether this build is the one that gives it its values."""
        return self.device.type != "meta" and not self._is_filled(matrix)

    def _placed(
        self, parts: Parts, empty: Callable[["Weights"], Matrix], fill: Callable[[Matrix], None]
    ) -> Matrix:
        first = next(iter(parts))
        if self.host and self.host.takes(self.layer, first):
            hollow = empty(dataclasses.replace(self, is_hollow=True))
            return self.host.hold(self.layer, first, hollow, fill)
        fill(matrix := empty(self))
        return matrix

    def _is_filled(self, matrix: Matrix) -> bool:
        return bool(self.memory and self.memory.is_filled(planes_of(matrix)[0]))

    def _plain(self, *shape: int) -> Tensor:
        if math.prod(shape) >= _LEAST_KEPT_VALUES:
            return self._kept(shape, self.dtype)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def _kept(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self.is_hollow:
            return torch.empty(shape, dtype=dtype, device="meta")
        if self.memory:
            return self.memory.weight(shape, dtype, self.device)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _empty(self, form: Form | None, rows: Sequence[int], columns: int) -> Matrix:
        if form:
            return form.empty(rows, columns, self.device, self._kept)
        return self._kept([*rows, columns], self.dtype)

    def _empty_experts(self, forms: list[list[Form | None]], rows: int, columns: int) -> Matrix:
        packed = [form for own in forms for form in own if form]
        orders = [{form.order for form in own if form} for own in forms]
        can_pack = all(map(all, forms)) and all(len(own) == 1 for own in orders)
        common = common_form(packed) if packed and can_pack else None
        if common is None or not any(form.order for form in packed):
            return self._empty(common, [len(forms), rows], columns)
        each = [own.pop() or range(columns) for own in orders]
        longest = max(map(len, each))
        padded = [[*order, *[-1] * (longest - len(order))] for order in each]
        matrix = common.empty([len(forms), rows], longest, self.device, self._kept)
        order = torch.tensor(padded, dtype=torch.int32).to(self.device)
        return dataclasses.replace(matrix, order=order)

    def _forms(
        self, parts: Parts, columns: int | Cut, expert: int | None = None
    ) -> dict[str, Form | None]:
        return {
            piece.part: self.source.form(piece) if all(cut.size for cut in piece.cuts) else None
            for piece in self._pieces(parts, [columns], "weight", expert)
        }

    def _pieces(
        self, parts: Parts, columns: Sequence[int | Cut], kind: Kind, expert: int | None
    ) -> list[Piece]:
        return [
            Piece(part, self.layer, kind, tuple(map(_stored, (rows, *columns))), expert)
            for part, rows in parts.items()
        ]

    def _fill(
        self,
        matrix: Matrix,
        parts: Parts,
        columns: Sequence[int | Cut],
        kind: Kind,
        expert: int | None = None,
    ) -> None:
        if self._is_filled(matrix):
            return
        start = 0
        for piece in self._pieces(parts, columns, kind, expert):
            filled, stop = start + piece.cuts[0].size, start + _size(parts[piece.part])
            self.source.fill(matrix[start:filled], piece)
            if filled < stop and self.device.type != "meta":
                for plane in planes_of(matrix[filled:stop]):
                    plane.zero_()
            start = stop


def planes_of(matrix: Matrix) -> list[Tensor]:
    return list(matrix.planes.values()) if isinstance(matrix, Packed) else [matrix]


def bytes_of(matrix: Matrix) -> int:
    return sum(plane.nbytes for plane in planes_of(matrix))


def _rows(parts: Parts) -> int:
    return sum(map(_size, parts.values()))


def _size(size: int | Cut) -> int:
    return size.size if isinstance(size, Cut) else size


def _stored(size: int | Cut) -> Cut:
    if isinstance(size, Cut):
        return Cut(size.whole, min(size.start, size.whole), min(size.stop, size.whole))
    return Cut.all_of(size)
