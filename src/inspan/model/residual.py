"""The residual stream."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels.linear.low_rank import AdapterTiles
from inspan.kernels.norm import Norm
from inspan.kernels.suite import Kernels
from inspan.transport.links import Collectives


class Aside(NamedTuple):
    """A model's several streams, while a block adds to zeros in their place: see streams.py."""

    streams: Tensor
    logits: Tensor  # of their shares of what it adds


@dataclass
class Residual:
    """Its value is `total + pending`: the addition waits for the next norm, which does it free.

    With `links`, every rank of the stage holds the same stream.
    """

    total: Tensor
    links: Collectives | None = None
    pending: Tensor | None = None
    keep: Tensor | None = None  # the only tokens that the next addition goes on with
    given: Tensor | None = None  # what the next block reads, in place of the stream's norm
    layer_inputs: Tensor | None = None  # [tokens, the stage's layers, size]: see layer_inputs.py
    aside: Aside | None = None
    selection: Tensor | None = None  # of keys, by the latest indexer: see indexed_latents.py
    adapters: AdapterTiles | None = None  # if any token has a LoRA adapter
    kept_adapters: AdapterTiles | None = None  # those of the tokens in `keep`

    def normed(self, norm: Norm, kernels: Kernels) -> Tensor:
        if self.given is not None:
            return self.given
        pending, self.pending = self.pending, None
        return kernels.add_norm(self.total, pending, norm)

    def settled(self) -> Tensor:
        pending, self.pending = self.pending, None
        if pending is not None:
            self.total += pending.sum(0) if pending.ndim == 3 else pending
        return self.total

    def narrow(self) -> None:
        """Go on with the tokens in `keep` now, for a block that reads no others."""
        if self.keep is not None:
            self.total, self.keep = self.settled().index_select(0, self.keep), None
            self.adapters = self.kept_adapters

    def with_selection(self, width: int) -> "Residual":
        """Both in one tensor, for the next stage. A rank without heads has selected nothing."""
        total, selection = self.settled(), self.selection
        if selection is None:
            selection = total.new_zeros(len(total), width, dtype=torch.int32)
        return Residual(torch.cat([total, selection.view(total.dtype)], 1))

    def take_selection(self, hidden: int) -> None:
        """Undo `with_selection`. By way of one dimension, or a single row would keep its stride."""
        total, bits = (
            part.flatten().clone().view(part.shape) for part in self.total.tensor_split([hidden], 1)
        )
        self.total, self.selection = total, bits.view(torch.int32)

    def over_ranks(self, own: Tensor) -> Tensor:
        return self.links.all_reduce(own) if self.links else own
