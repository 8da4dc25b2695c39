"""The part of an attention block that selects the keys which each token reads."""

import torch
from torch import Tensor

from inspan.core.model.spec import IndexerSpec
from inspan.kernels.indexed.layout import IndexedLayout
from inspan.kernels.indexed.store import AXES, IndexCache, IndexRope
from inspan.kernels.suite import Kernels
from inspan.model.blocks import CacheFormat, TensorSpec


class Indexer:
    """Every rank holds all of it, and selects the same. Its block makes the projections."""

    def __init__(self, spec: IndexerSpec, kernels: Kernels, rope: IndexRope) -> None:
        self._spec, self._kernels, self._rope = spec, kernels, rope

    def tensors(self, form: CacheFormat) -> tuple[TensorSpec, ...]:
        """Never in fp8: rounding would change which keys are read, and these are few bytes."""
        keys = TensorSpec((form.page_size, self._spec.size), form.activation_dtype)
        positions = TensorSpec((form.page_size, AXES), torch.int32)
        return (keys, positions) if self._spec.group > 1 else (keys,)

    def bind(self, tensors: list[Tensor]) -> None:
        self._cache = IndexCache(*tensors)

    def store(self, queries: Tensor, keys: Tensor, layout: IndexedLayout) -> Tensor:
        """Returns the queries for `select`."""
        queries = queries.view(len(queries), self._spec.heads, self._spec.size)
        return self._kernels.store_index(queries, keys, layout, self._rope, self._cache)

    def select(self, queries: Tensor, weights: Tensor | None, layout: IndexedLayout) -> Tensor:
        return self._kernels.select_keys(queries, weights, self._cache.keys, layout, self._spec)
