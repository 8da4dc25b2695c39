"""What a worker needs of a decoder, whether it is ours or wraps one from transformers."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from inspan.core.spec import ModelSpec
from inspan.model.attention import PagedAttention
from inspan.model.batch import Batch
from inspan.model.delta_net import DeltaNet
from inspan.model.residual import Residual
from inspan.model.sharding import Shard
from inspan.transport.links import Collectives


class AnyDecoder(Protocol):
    """`Decoder` describes the methods."""

    spec: ModelSpec
    shard: Shard

    @property
    def mixers(self) -> Sequence[PagedAttention | DeltaNet]: ...

    def __call__(
        self,
        batch: Batch,
        caches: Sequence[Any],
        links: Collectives | None = None,
        incoming: Tensor | None = None,
    ) -> Tensor: ...

    def run_layers(
        self,
        batch: Batch,
        caches: Sequence[Any],
        links: Collectives | None,
        incoming: Tensor | None,
    ) -> Residual: ...

    def logits(self, stream: Residual, links: Collectives | None) -> Tensor: ...
