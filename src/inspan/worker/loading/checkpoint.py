"""Weights from a checkpoint's files."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor

from inspan.checkpoint.files import damaged
from inspan.checkpoint.layouts import open_checkpoint
from inspan.checkpoint.quantisation import MATRIX_TENSORS, find_matrix
from inspan.checkpoint.tensors import FLOAT_TYPES, StoredTensor, Tensors
from inspan.checkpoint.weight_files import find_tensors
from inspan.core.errors import Cause, InspanError
from inspan.core.model.quantisation import Scheme
from inspan.core.model.spec import ModelSpec, NgramsSpec
from inspan.families import FAMILIES
from inspan.families.pooling import as_whole_model, head_names
from inspan.families.towers import TEXT_ONLY
from inspan.kernels.packed.layout import Matrix, Packed
from inspan.model.forms import Form
from inspan.model.ngram_table import NgramTable
from inspan.model.weights import Piece, WeightSource, bytes_of, planes_of
from inspan.worker.loading.files import CPU, Files
from inspan.worker.loading.formats import read_scale, rounded_to_fp8, stored_quantised
from inspan.worker.loading.halves import fill_from_halves
from inspan.worker.loading.leftovers import (
    as_first_expert,
    is_needless,
    refuse_lost_tensors,
    tell_of_unused,
)
from inspan.worker.loading.ngram_tables import stored_table
from inspan.worker.loading.packing import deinterleaved, fill_quantised
from inspan.worker.loading.pickled import read_pickled
from inspan.worker.loading.quantised import Quantised

_SAME_MODEL = "Check that config.json and the weights are of the same model."
_VOCABULARY = ("embedding", "head")


class CheckpointWeights(WeightSource):
    """On the meta device it only checks what is asked for, and reports its bytes."""

    def __init__(
        self, path: Path, tensors: Tensors, names: Mapping[str, str], scheme: Scheme | None = None
    ) -> None:
        self.on_bytes: Callable[[int], None] = lambda _: None
        self._path = path
        self._tensors = tensors
        self._names = names
        self._scheme = scheme
        self._used: set[str] = set()
        self._matrices: dict[str, Quantised] = {}  # by module; each is asked for four times
        self._files = Files()

    @classmethod
    def of_model(
        cls, path: Path, spec: ModelSpec, names: Mapping[str, str] | None = None
    ) -> "CheckpointWeights":
        family = FAMILIES[spec.family]
        tensors = open_checkpoint(path).tensors(read_pickled)
        tensors = family.arrange(as_whole_model(spec, tensors) if spec.pooling else tensors)
        if spec.pooling:
            names = {**family.weight_names, **head_names(spec.pooling)}
            for own in filter(None, (layer.folder for layer in spec.pooling.layers)):
                found = find_tensors(path / own, read_pickled)
                tensors |= {f"{own}/{name}": tensor for name, tensor in found.items()}
        spare = family.spare_prefixes(spec)
        tensors = {name: one for name, one in tensors.items() if not name.startswith(spare)}
        if spec.tied_embeddings:  # a writer that drops duplicates may have kept either name
            embedding, head = (f"{family.weight_names[part]}.weight" for part in _VOCABULARY)
            if head in tensors:
                tensors.setdefault(embedding, tensors[head])
        return cls(path, tensors, names or family.weight_names, spec.quantisation)

    def has_own_head(self) -> bool:
        """transformers does not tie a stored head that differs, whatever the config says."""
        embedding, head = (self._names[part] for part in _VOCABULARY)
        stored = self._tensors.get(f"{head}.weight")
        table = self._tensors.get(f"{embedding}.weight")
        self._used.add(f"{head}.weight")
        if not (stored and table):
            return bool(stored or find_matrix(self._scheme, self._tensors, head))
        return bool(stored.size) and not self._files.are_equal(stored, table)

    @property
    def unused(self) -> list[str]:
        """Stored tensors that nothing asked for. GPTQ gives every matrix a bias of zeros."""
        return [
            name
            for name, stored in self._tensors.items()
            if name not in self._used
            and not is_needless(name)
            and not (name.endswith(".bias") and self._is_zero(stored))
        ]

    def account(self, layers: int, notify: Callable[[str], None]) -> None:
        """For the tensors that a build has left. Other ranks take those of other layers."""
        known = {
            module.format(layer=layer, expert=0)
            for module in self._names.values()
            for layer in range(layers)
        }
        unused = self.unused
        refuse_lost_tensors(self._path, unused, self._used)
        strays = [
            name
            for name in unused
            if as_first_expert(name).rpartition(".")[0] not in known
            and not name.startswith("vision.")
        ]
        tell_of_unused(strays, notify)

    def form(self, piece: Piece) -> Form | None:
        source = self._quantised(piece)
        rounds = self._scheme and self._scheme.while_loading and not piece.is_vocabulary
        if source is None and rounds:
            source = rounded_to_fp8(self._files, self._plain(piece))
        form = source.form_of(piece.cuts[1]) if source else None
        # A row that is looked up would keep its stored order and padding.
        return None if form and form.order and piece.part.endswith("embedding") else form

    def fill(self, destination: Matrix, piece: Piece) -> None:
        source = self._quantised(piece) or self._plain(piece)
        size = bytes_of(destination)
        if not size or planes_of(destination)[0].is_meta:
            self.on_bytes(size)
        elif isinstance(source, Quantised):
            fill_quantised(destination, source, piece.cuts[0], piece.cuts[1], self.on_bytes)
        elif isinstance(destination, Packed):
            rounded = rounded_to_fp8(self._files, source)
            fill_quantised(destination, rounded, piece.cuts[0], piece.cuts[1], self.on_bytes)
        else:
            self._fill_plain(destination, source, piece)

    def cache_scale(self, part: str, layer: int | None) -> float | None:
        projection = self._names[part].format(layer=layer)
        block, own = projection.rpartition(".")[0], f"{part[0]}_scale"
        names = (
            f"{block}.{own}",
            f"{projection}.{own}",
            f"{block}.attn.{own}",
            f"{projection}.output_scale",
            f"{block}.kv_scale",
        )
        name = next((name for name in names if name in self._tensors), None)
        if name is None:
            return None
        self._used.add(name)
        return read_scale(self._files, self._floats(name), name)

    def ngram_table(self, layer: int, spec: NgramsSpec) -> NgramTable:
        module = self._names["ngram_table"].format(layer=layer)
        own = {name: one for name, one in self._tensors.items() if name.startswith(f"{module}.")}
        self._used.update(own)
        within = {name.removeprefix(f"{module}."): one for name, one in own.items()}
        return stored_table(self._path, within, module, spec)

    def _fill_plain(self, destination: Tensor, stored: StoredTensor, piece: Piece) -> None:
        if stored.encoding:
            values = self._files.read(stored, destination.device, *piece.cuts).float()
            destination.copy_(values - 1 if stored.encoding == "plus_one" else (-values).log())
            self.on_bytes(destination.nbytes)
        elif stored.halves:
            fill_from_halves(destination, self._files, stored.halves, piece.cuts[0])
            self.on_bytes(destination.nbytes)
        elif len(stored.shape) > len(piece.cuts):  # a convolution's, with a row for each output
            rows, columns = piece.cuts
            values = self._files.read(stored, destination.device, rows).flatten(1)
            destination.copy_(values[:, columns.start : columns.stop])
            self.on_bytes(destination.nbytes)
        else:
            self._files.read_into(destination, stored, piece.cuts, self.on_bytes)
        if stored.interleaved_head:
            destination.copy_(deinterleaved(destination, stored.interleaved_head))

    def _quantised(self, piece: Piece) -> Quantised | None:
        module = piece.module(self._names)
        if piece.kind == "bias":
            return None
        is_new = module not in self._matrices
        if is_new and (matrix := find_matrix(self._scheme, self._tensors, module)):
            _require_shape(f"{module}.weight", matrix.codes.path, matrix.shape, piece)
            self._matrices[module] = stored_quantised(self._files, matrix, module)
            self._used.update(f"{module}.{last}" for last in MATRIX_TENSORS)
        return self._matrices.get(module)

    def _plain(self, piece: Piece) -> StoredTensor:
        name = f"{piece.module(self._names)}.{piece.kind}"
        if name not in self._tensors:
            fix = TEXT_ONLY if name.startswith("vision.") else _SAME_MODEL
            raise damaged(self._path, f"has no tensor {name}", fix)
        self._used.add(name)
        stored = self._floats(name)
        is_flattened = len(stored.shape) > len(piece.cuts) == 2
        shape = (stored.shape[0], math.prod(stored.shape[1:])) if is_flattened else stored.shape
        _require_shape(name, stored.path, shape, piece)
        return stored

    def _is_zero(self, stored: StoredTensor) -> bool:
        return stored.dtype in FLOAT_TYPES and not self._files.read(stored, CPU).any()

    def _floats(self, name: str) -> StoredTensor:
        stored = self._tensors[name]
        if stored.dtype not in FLOAT_TYPES:
            raise InspanError(
                Cause.DTYPE_UNSUPPORTED,
                f"{name} in {stored.path} has the type {stored.dtype}.",
                "Use the model's 16-bit checkpoint.",
            )
        return stored


def _require_shape(name: str, path: Path, shape: tuple[int, ...], piece: Piece) -> None:
    if shape != piece.whole_shape:
        problem = f"holds {name} as {list(shape)}, where the config needs {list(piece.whole_shape)}"
        raise damaged(path, problem, _SAME_MODEL)
