"""EAGLE-3: one layer that guesses token i + 2 from token i + 1 and the target's streams at i."""

from dataclasses import replace

import torch
from torch import Tensor

from inspan.core.model.spec import AttentionSpec
from inspan.core.model.speculation import Eagle3
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.attention import Attention
from inspan.model.decoder import BLOCKS, Decoder
from inspan.model.drafters.base import Pick, Seen
from inspan.model.drafters.tapping import OwnTables, Tapping
from inspan.model.norms import load_norm
from inspan.model.residual import Residual
from inspan.model.weights import Weights
from inspan.transport.links import Collectives


class EagleLayer(Tapping):
    reads_draws = True
    lag = 1

    def __init__(
        self, asked: Eagle3, target: Decoder, kernels: Kernels, weights: Weights, own: OwnTables
    ) -> None:
        super().__init__(asked, target, kernels, weights, own)
        spec, count, first = asked.spec, len(asked.taps), replace(weights, layer=0)
        mixer, feed_forward = spec.layers[0].blocks
        assert isinstance(mixer, AttentionSpec)
        self._asked = asked
        self._attention = Attention(spec, mixer, kernels, first)
        self._feed_forward = BLOCKS[type(feed_forward)](spec, feed_forward, kernels, first)
        self._token_norm = load_norm(spec, first, "mixer_norm")
        self._state_norm = load_norm(spec, first, "state_norm")
        self._tap_norms = [
            load_norm(spec, replace(weights, layer=index), "tap_norm")
            for index in range(count * asked.norms_each_tap)
        ]
        self._taps_norm = None
        if asked.norms_all_taps:
            self._taps_norm = load_norm(spec, weights, "taps_norm", count * spec.hidden_size)
        self.caching = [self._attention]

    def open_slots(self, count: int) -> None:
        weight, dtype = self._final_norm.weight, self._target.activation_dtype
        self._states = weight.new_zeros(count + 1, len(weight), dtype=dtype)

    def absorb(self, step: Step, seen: Seen, links: Collectives | None) -> None:
        assert seen.following is not None and seen.newest is not None
        norm, parts = self._kernels.add_norm, self._tapped(seen)
        for index, own in enumerate(self._tap_norms):
            parts[index] = norm(parts[index], None, own)
        streams = torch.cat(parts, dim=1)
        states = self._merged(norm(streams, None, self._taps_norm) if self._taps_norm else streams)
        self._attention.cache_only(self._stream(seen.following, states, step, links), step)
        self._states[step.row_slots] = states.index_select(0, seen.newest)

    def draft(self, step: Step, pick: Pick, links: Collectives | None) -> Tensor:
        stream = self._stream(step.tokens, self._states[step.slots], step, links)
        self._attention(stream, step)
        self._feed_forward(stream, step)
        if self._asked.norms_feedback:
            self._states[step.slots] = stream.normed(self._final_norm, self._kernels)
        else:
            self._states[step.slots] = stream.settled()
        return pick(self._logits(stream))

    def _stream(
        self, tokens: Tensor, states: Tensor, step: Step, links: Collectives | None
    ) -> Residual:
        embedded = self._kernels.add_norm(self._embed(tokens, step, links), None, self._token_norm)
        normed = self._kernels.add_norm(states, None, self._state_norm)
        total = normed if self._asked.norms_residual else states
        return Residual(total, links, given=torch.cat([embedded, normed], dim=1))
