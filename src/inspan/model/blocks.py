"""What a decoder asks of its blocks, and a worker of a decoder."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from inspan.core.model.spec import ModelSpec
from inspan.core.protocol.pools import Keeps
from inspan.kernels.step import Step
from inspan.model.residual import Residual
from inspan.model.sharding import Shard
from inspan.transport.links import Collectives


class Block(Protocol):
    def __call__(self, stream: Residual, step: Step) -> None:
        """Add its result to the stream."""


class CacheFormat(NamedTuple):
    page_size: int
    dtype: torch.dtype  # of keys and values
    activation_dtype: torch.dtype
    processors: int
    drafts: int = 0  # the most that follow a decoding row's first token, and may be taken back


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class PoolSpec(NamedTuple):
    keeps: Keeps
    tensors: tuple[TensorSpec, ...]  # of one page


class CachingBlock(ABC):
    """One that keeps something of earlier tokens. Nothing else in a worker knows what."""

    layout_key: Hashable  # blocks with the same one share their entry of `Step.layouts`

    @abstractmethod
    def pool(self, form: CacheFormat) -> PoolSpec: ...

    @abstractmethod
    def bind(self, tensors: list[Tensor]) -> None:
        """Those that it declared, each with the pool's pages as a first dimension."""

    @abstractmethod
    def lay_out(self, step: Step, page_table: Tensor, form: CacheFormat) -> object:
        """Its entry of `Step.layouts`. This runs before any block, and may be inside a graph."""


class AnyDecoder(Protocol):
    """Ours, which describes the methods, or one that wraps a model from transformers."""

    spec: ModelSpec
    shard: Shard

    @property
    def caching(self) -> Sequence[CachingBlock]: ...

    def run_layers(
        self, step: Step, links: Collectives | None, incoming: Tensor | None, keep: Tensor | None
    ) -> Residual: ...

    def logits(self, stream: Residual) -> Tensor: ...
