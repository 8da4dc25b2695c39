"""The steps of models that make vectors: a decoder's with another head, and an encoder's."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag

from inspan.core.model.pooling import PoolingMode
from inspan.core.model.spec import ModelSpec
from inspan.core.protocol.request import Texts
from inspan.core.protocol.step import NAN_TOKEN, Masks, StepPlan, StepResult
from inspan.kernels.attention.text_attention import TextSpans
from inspan.kernels.step import Step
from inspan.model.decoder import Decoder
from inspan.model.encoder import Encoder
from inspan.worker.step.results import PendingResult
from inspan.worker.step.rows import Bucket, Ints, Rows, spread
from inspan.worker.step.runner import Runner
from inspan.worker.step.scores import PromptScores
from inspan.worker.step.transfer import Download, upload


def runner_for(spec: ModelSpec) -> type[Runner]:
    return EncoderRunner if spec.is_encoder else PoolingRunner if spec.pooling else Runner


@dataclass
class _PendingVectors(PendingResult):
    """A row that has ended also gets a token, which says only whether its vectors are numbers."""

    spans: list[tuple[int, int]] = field(default_factory=list)  # each row's first vector, and count

    def result(self) -> StepResult:
        (vectors,) = self.download.arrays()
        result = StepResult([])
        for first, count in self.spans:
            own = vectors[first : first + count]
            token = 0 if np.isfinite(own).all() else NAN_TOKEN
            result.tokens.append([token] if count else [])
            result.vectors.append(own.tobytes())
        return result


class PoolingRunner(Runner):
    """Only a text's last token is pooled, so prompts come in chunks and share their prefixes."""

    def capture(self, bucket: Bucket) -> None:
        if bucket.prompts:  # nothing decodes
            super().capture(bucket)

    def _forward(self, step: Step, scores: PromptScores | None = None) -> list[Tensor]:
        if not self._shard.is_last:
            return super()._forward(step)
        decoder = self._decoder
        assert isinstance(decoder, Decoder)
        self._prepare(step)
        incoming = None if self._shard.is_first else self._handover.take(len(step.tokens))
        stream = decoder.run_layers(step, self._peers, incoming, step.draw_tokens)
        return [decoder.pooling_head(stream.normed(decoder.final_norm, self._device.kernels))]

    def _unsampled(self, outputs: list[Tensor], rows: Rows) -> PendingResult:
        if not (outputs and self._shard.leads):
            return super()._unsampled(outputs, rows)
        download = Download([outputs[0][: rows.bucket.draws]], self._device.torch_device)
        spans = zip(rows.first_draws.tolist(), rows.yields.astype(int).tolist(), strict=True)
        return _PendingVectors(download, spans=list(spans))


class EncoderRunner(Runner):
    """Each row is a pack of whole texts, whose tokens are in its admission."""

    def launch(self, plan: StepPlan, await_masks: Callable[[], Masks] = Masks) -> PendingResult:
        encoder, device = self._decoder, self._device.torch_device
        assert isinstance(encoder, Encoder) and encoder.spec.pooling
        packs = plan.texts or [Texts([count], [0]) for count in plan.counts]  # in a warm-up
        counts = [len(pack.lengths) for pack in packs]
        tokens = np.concatenate([np.array(one.tokens, np.int32) for one in plan.admissions])
        host_lengths = [length for pack in packs for length in pack.lengths]
        lengths = np.array(host_lengths, np.int32)
        seconds = np.array([size for pack in packs for size in pack.second_parts], np.int32)
        unpooled = np.array([pack.unpooled for pack in packs], np.int32).repeat(counts)
        owners, places = spread(lengths)
        firsts = lengths.cumsum(dtype=np.int32) - lengths
        types = (places >= (lengths - seconds)[owners]) & (encoder.spec.token_types > 1)
        positions = _position_rows(encoder.spec, tokens, places, firsts[owners])
        modes, skipped = encoder.spec.pooling.modes, np.minimum(unpooled, lengths - 1)
        bags = [array for mode in modes for array in _bags(mode, firsts, lengths, skipped)]
        arrays = upload([tokens, positions, types.astype(np.int32), firsts, lengths, *bags], device)
        spans = TextSpans(arrays[3], arrays[4], host_lengths)
        hidden = encoder(arrays[0], arrays[1], arrays[2], spans).float()
        pooled = [_pool(mode, hidden, *arrays[5 + 3 * n :][:3]) for n, mode in enumerate(modes)]
        download = Download([encoder.pooling_head(torch.cat(pooled, 1))], device)
        rows = zip(itertools.accumulate(counts, initial=0), counts, strict=False)
        return _PendingVectors(download, spans=list(rows))


def _position_rows(spec: ModelSpec, tokens: Ints, places: Ints, text_firsts: Ints) -> Ints:
    """RoBERTa gives a padding token the row before position 0's, and does not count it."""
    if not (first := spec.first_learned_position):
        return places
    is_real = tokens != first - 1
    earlier = is_real.cumsum(dtype=np.int32) - is_real
    return np.where(is_real, first + earlier - earlier[text_firsts], first - 1).astype(np.int32)


def _bags(
    mode: PoolingMode, firsts: Ints, lengths: Ints, skipped: Ints
) -> tuple[Ints, Ints, NDArray[np.float32]]:
    """The tokens that are pooled, where each text's begin among them, and the weight of each."""
    begins = lengths - 1 if mode == "lasttoken" else skipped
    counts = np.ones_like(lengths) if mode == "cls" else lengths - begins
    owners, places = spread(counts)
    places += begins[owners]
    weights = places + 1.0 if mode == "weightedmean" else np.ones(len(places))
    totals = np.bincount(owners, weights) ** (0.5 if mode == "mean_sqrt_len_tokens" else 1)
    offsets = counts.cumsum(dtype=np.int32) - counts
    return firsts[owners] + places, offsets, (weights / totals[owners]).astype(np.float32)


def _pool(
    mode: PoolingMode, hidden: Tensor, tokens: Tensor, offsets: Tensor, weights: Tensor
) -> Tensor:
    if mode == "max":
        return embedding_bag(tokens, hidden, offsets, mode="max")
    return embedding_bag(tokens, hidden, offsets, mode="sum", per_sample_weights=weights)
