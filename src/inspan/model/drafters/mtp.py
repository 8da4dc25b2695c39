"""A checkpoint's own head: one layer that guesses token i + 2 from token i + 1 and state i."""

from dataclasses import replace

import torch
from torch import Tensor

from inspan.core.model.spec import ModelSpec
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.attention import Attention
from inspan.model.decoder import BLOCKS, Decoder
from inspan.model.drafters.base import Drafter, Pick, Seen
from inspan.model.latent_attention import LatentAttention
from inspan.model.linear import project
from inspan.model.norms import load_norm
from inspan.model.residual import Residual
from inspan.model.weights import Weights
from inspan.transport.links import Collectives


class MtpHead(Drafter):
    reads_draws = True
    lag = 1

    def __init__(
        self, spec: ModelSpec, target: Decoder, kernels: Kernels, weights: Weights
    ) -> None:
        assert spec.mtp_layer
        self.taps = (len(spec.layers) - 1,)
        self._target = target
        self._kernels = kernels
        self._token_norm = load_norm(spec, weights, "mtp_token_norm")
        self._state_norm = load_norm(spec, weights, "mtp_state_norm")
        self._input = weights.matrix("mtp_input", spec.hidden_size, 2 * spec.hidden_size)
        self._blocks = [
            BLOCKS[type(block)](spec, block, kernels, replace(weights, layer=0))
            for block in spec.mtp_layer.blocks
        ]
        self._final_norm = load_norm(spec, weights, "final_norm")
        attention = self._blocks[0]
        assert isinstance(attention, Attention | LatentAttention)
        self._attention, self.caching = attention, [attention]

    def open_slots(self, count: int) -> None:
        weight, dtype = self._final_norm.weight, self._target.activation_dtype
        self._states = weight.new_zeros(count + 1, len(weight), dtype=dtype)

    def absorb(self, step: Step, seen: Seen, links: Collectives | None) -> None:
        """Only keys and values are kept, so the rest of the layer waits for a draft."""
        assert seen.following is not None and seen.newest is not None
        states = self._kernels.add_norm(seen.streams[0], None, self._target.final_norm)
        self._attention.cache_only(self._stream(seen.following, states, step, links), step)
        self._states[step.row_slots] = states.index_select(0, seen.newest)

    def draft(self, step: Step, pick: Pick, links: Collectives | None) -> Tensor:
        stream = self._stream(step.tokens, self._states[step.slots], step, links)
        for block in self._blocks:
            block(stream, step)
        self._states[step.slots] = stream.normed(self._final_norm, self._kernels)
        return pick(self._target.logits(stream, self._final_norm))

    def _stream(
        self, tokens: Tensor, states: Tensor, step: Step, links: Collectives | None
    ) -> Residual:
        kernels, embedded = self._kernels, self._target.embed(tokens, step.positions, links)
        parts = (embedded, self._token_norm), (states, self._state_norm)
        x = torch.cat([kernels.add_norm(part, None, norm) for part, norm in parts], dim=1)
        return Residual(project(kernels, x, self._input), links)
