"""What the drafters that read several of the target's layers have in common."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from inspan.core.model.speculation import Dflash, Eagle3
from inspan.kernels.embed import Extras
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.decoder import Decoder
from inspan.model.drafters.base import Drafter, Seen
from inspan.model.linear import ColumnParallel, project
from inspan.model.norms import load_norm
from inspan.model.residual import Residual
from inspan.model.weights import Weights
from inspan.transport.links import Collectives


class OwnTables(NamedTuple):
    """Those that a checkpoint has. The others are the target's."""

    embedding: bool
    head: bool
    head_tokens: Tensor | None  # if its head has only some: the token of each row


class Tapping(Drafter):
    def __init__(
        self,
        asked: Dflash | Eagle3,
        target: Decoder,
        kernels: Kernels,
        weights: Weights,
        own: OwnTables,
    ) -> None:
        spec, hidden = asked.spec, asked.spec.hidden_size
        self.taps = tuple(dict.fromkeys(asked.taps))
        self._order = [self.taps.index(tap) for tap in asked.taps]
        self._target = target
        self._kernels = kernels
        self._vocabulary = share = weights.shard.vocabulary(spec.vocab_size)
        self._merge = weights.matrix("merge", hidden, len(asked.taps) * hidden)
        self._final_norm = load_norm(spec, weights, "final_norm")
        self._embedding = weights.matrix("embedding", share, hidden) if own.embedding else None
        self._head = None
        if own.head:  # a short one is whole on every rank
            rows = share if own.head_tokens is None else len(own.head_tokens)
            self._head = ColumnParallel(kernels, weights.matrix("head", rows, hidden))
            tokens = own.head_tokens
            if tokens is None:
                tokens = torch.arange(min(share.start, share.whole), min(share.stop, share.whole))
            columns = torch.full((max(share.stop, share.whole),), -1)
            columns[tokens] = torch.arange(len(tokens))
            self._columns = columns[share.start : share.stop].to(weights.device)

    def _tapped(self, seen: Seen) -> list[Tensor]:
        return [seen.streams[index] for index in self._order]

    def _merged(self, streams: Tensor) -> Tensor:
        return project(self._kernels, streams, self._merge)

    def _embed(
        self, tokens: Tensor, step: Step, links: Collectives | None, scale: float = 1
    ) -> Tensor:
        """They were trained on the table's rows as stored, which some targets scale."""
        target = self._target
        if self._embedding is None:
            embedded = target.embed(tokens, step.positions, links)
            scale /= target.spec.embedding_scale
        else:
            first, dtype = self._vocabulary.start, target.activation_dtype
            embedded = self._kernels.embed(tokens, self._embedding, dtype, first, Extras())
            embedded = links.all_reduce(embedded) if links else embedded
        return embedded if scale == 1 else embedded * scale

    def _logits(self, stream: Residual) -> Tensor:
        """Of this rank's share of the target's vocabulary."""
        if self._head is None:
            return self._target.logits(stream, self._final_norm)
        logits = self._head(stream, self._final_norm)
        return functional.pad(logits, (0, 1), value=-math.inf)[:, self._columns]
