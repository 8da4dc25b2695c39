"""The head of a model with several streams: as `MtpHead`, but its state is all of them."""

from dataclasses import replace

import torch
from torch import Tensor

from inspan.core.model.spec import ModelSpec
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.attention import Attention
from inspan.model.decoder import BLOCKS, Decoder
from inspan.model.drafters.base import Drafter, Pick, Seen
from inspan.model.linear import project
from inspan.model.norms import load_norm
from inspan.model.residual import Residual
from inspan.model.streams import StreamMix, join_streams
from inspan.model.weights import Weights
from inspan.transport.links import Collectives


class StreamsMtpHead(Drafter):
    reads_draws = True
    lag = 1

    def __init__(
        self, spec: ModelSpec, target: Decoder, kernels: Kernels, weights: Weights
    ) -> None:
        assert spec.mtp_layer and spec.final_mix
        hidden = spec.hidden_size
        self.taps = (len(spec.layers) - 1,)
        self._target, self._kernels, self._count = target, kernels, spec.streams
        self._token_norm = load_norm(spec, weights, "mtp_token_norm", hidden)
        self._state_norm = load_norm(spec, weights, "mtp_state_norm")
        self._token_input = weights.matrix("mtp_token_input", hidden, hidden)
        self._state_input = weights.matrix("mtp_state_input", hidden, hidden)
        self._blocks = [
            BLOCKS[type(block)](spec, block, kernels, replace(weights, layer=0))
            for block in spec.mtp_layer.blocks
        ]
        self._final_mix = StreamMix(spec, spec.final_mix, kernels, weights)
        self._first_mix, attention = self._blocks[:2]
        assert isinstance(attention, Attention)
        self._attention, self.caching = attention, [attention]

    def open_slots(self, count: int) -> None:
        weight, dtype = self._state_norm.weight, self._target.activation_dtype
        self._states = weight.new_zeros(count + 1, len(weight), dtype=dtype)

    def absorb(self, step: Step, seen: Seen, links: Collectives | None) -> None:
        assert seen.following is not None and seen.newest is not None
        self._first_mix(stream := self._stream(seen.following, seen.streams[0], step, links), step)
        self._attention.cache_only(stream, step)
        self._states[step.row_slots] = seen.streams[0].index_select(0, seen.newest)

    def draft(self, step: Step, pick: Pick, links: Collectives | None) -> Tensor:
        stream = self._stream(step.tokens, self._states[step.slots], step, links)
        for block in self._blocks:
            block(stream, step)
        self._states[step.slots] = join_streams(self._kernels, stream, self._count)[0]
        self._final_mix(stream)
        return pick(self._target.logits(stream))

    def _stream(
        self, tokens: Tensor, states: Tensor, step: Step, links: Collectives | None
    ) -> Residual:
        kernels, embedded = self._kernels, self._target.embed(tokens, step.positions, links)
        own = project(
            kernels, kernels.add_norm(embedded, None, self._token_norm), self._token_input
        )
        normed, _ = join_streams(kernels, Residual(states), self._count, self._state_norm)
        each = project(kernels, normed.view(-1, own.shape[1]), self._state_input)
        streams = torch.add(own[:, None], each.view(len(own), self._count, -1), alpha=self._count)
        return Residual(streams.flatten(1), links)
