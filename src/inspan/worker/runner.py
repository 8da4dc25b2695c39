"""One step on one rank: its share of the forward pass, then sampling if that is its job."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from inspan.core.messages import Capacity
from inspan.core.step import Masks, StepPlan, StepResult
from inspan.core.vision import Image
from inspan.kernels.paged_cache import Rows
from inspan.model.batch import Batch
from inspan.model.interface import AnyDecoder
from inspan.model.residual import Residual
from inspan.transport.links import Collectives, Links
from inspan.worker.batching import Batcher
from inspan.worker.caches import Caches
from inspan.worker.device import Device
from inspan.worker.graphs import DecodeGraphs
from inspan.worker.image_features import ImageFeatures
from inspan.worker.sampler import PendingResult, Sampler
from inspan.worker.scores import PromptScores
from inspan.worker.transfer import Download, upload


class Runner:
    def __init__(
        self,
        decoder: AnyDecoder,
        device: Device,
        links: Links | None,
        limits: Capacity,
        tower: Callable[[Image], Tensor] | None = None,
    ) -> None:
        spec, shard, slots = decoder.spec, decoder.shard, limits.max_num_seqs
        self.graphs = DecodeGraphs()
        self.caches = Caches(decoder, device.cache_dtype, device.place, slots)
        self._decoder = decoder
        self._shard = shard
        self._device = device
        self._links = links
        self._batcher = Batcher(device, spec, self.caches, limits)
        self._images = ImageFeatures(tower, device.place) if tower else None
        # A graph reads and leaves its tensors at addresses that last.
        self._sampler = None
        if shard.is_last and shard.leads:
            self._sampler = Sampler(device, slots, spec.vocab_size, self._batcher.last_tokens)
            self._logits = self._empty(slots, spec.vocab_size, torch.float32)
        if shard.stages > 1:
            tokens = limits.max_num_batched_tokens
            self._stream = self._empty(tokens, spec.hidden_size, device.activation_dtype)

    @property
    def waits_for_earlier_stage(self) -> bool:
        return not self._shard.is_first

    def rehearse(self, plan: StepPlan) -> None:
        """Call the kernels of a step without depending on what they make, to compile them."""
        rows = self._batcher.record(plan)
        nobody = _NoPeers(self._shard.ranks)
        self._forward(self._eager_batch(rows), nobody)
        if plan.scored_rows and self._shard.is_last:
            self._forward_and_score(plan, self._eager_batch(rows), nobody)
        if self._sampler:
            self._sampler.rehearse(self._logits)

    def lay_out(self, plan: StepPlan) -> Callable[[], Tensor]:
        """The step's forward pass alone, which returns the logits and can be run again."""
        batch = self._eager_batch(self._batcher.record(plan))
        return lambda: self._decoder(batch, self.caches.by_layer)

    def capture(self, size: int) -> None:
        no_rows = Rows(*np.zeros((3, 0), np.int32))
        inputs, uploaded = self._batcher.pack(no_rows, padded_rows=size).upload()
        batch = self._batcher.batch(no_rows, uploaded)
        self.graphs.capture(size, inputs, lambda: self._forward(batch, self._links))

    def launch(self, plan: StepPlan, await_masks: Callable[[], Masks] = Masks) -> PendingResult:
        """Queue the step. On a GPU this returns long before the step ends.

        Masks depend on the step before, so they are awaited once the forward pass is queued.
        """
        rows, links, shard = self._batcher.record(plan), self._links, self._shard
        features = self._images.take(plan, rows) if self._images else None
        if links and not shard.is_first:
            links.receive(self._stream[: sum(plan.counts)])
        count = len(plan.slots)
        prompt_scores = None
        if plan.scored_rows and shard.is_last:
            prompt_scores = self._forward_and_score(plan, self._eager_batch(rows, features), links)
        elif rows.decoding == count and not features and (size := self.graphs.size_for(count)):
            self.graphs.replay(size, self._batcher.pack(rows, padded_rows=size))
        else:
            self._forward(self._eager_batch(rows, features), links)
        if links and not shard.is_last:
            links.send(self._stream[: sum(plan.counts)])
        if plan.snapshots and self.caches.states:
            self.caches.states.after(plan)

        tokens = None
        masks = await_masks() if plan.awaits_masks else None
        if self._sampler:
            for admission in plan.admissions:
                self._sampler.admit(admission)
            yields = self._batcher.reaches_end(rows)
            tokens, pending = self._sampler.sample(self._logits[:count], rows, yields, masks)
            pending.prompt_scores = prompt_scores
        if links and shard.stages == 1:
            self._spread_tokens(tokens, rows, links)
        return pending if self._sampler else PendingResult(Download([], self._device.place))

    def collect(self, pending: PendingResult) -> StepResult:
        result = pending.result()
        if self._links:
            self._links.check()  # a sum that gave up must not leave as a token
        return result

    def _eager_batch(self, rows: Rows, features: tuple[Tensor, Tensor] | None = None) -> Batch:
        batch = self._batcher.batch(rows, self._batcher.pack(rows).upload()[1])
        batch.image_features = features
        return batch

    def _forward(self, batch: Batch, links: Collectives | None) -> None:
        out = self._decoder(batch, self.caches.by_layer, links, self._incoming(batch))
        if not self._shard.is_last:
            self._stream[: len(out)].copy_(out)
        elif self._sampler:
            self._logits[: len(out)].copy_(out)

    def _forward_and_score(
        self, plan: StepPlan, batch: Batch, links: Collectives | None
    ) -> PromptScores:
        """Unlike `_forward`, this keeps every token through the last layer."""
        decoder, caches, rows = self._decoder, self.caches.by_layer, batch.attention.rows
        ends, batch.scored = batch.scored, None
        stream = decoder.run_layers(batch, caches, links, self._incoming(batch)).settled()

        def head(tokens: Tensor) -> Tensor:
            return decoder.logits(Residual(tokens), links)

        scores = PromptScores(plan, rows, self._batcher.known_tokens, self._device.place)
        scores.compute(stream, head, self._shard.leads)
        logits = head(stream if ends is None else stream.index_select(0, ends))
        if self._sampler:
            self._logits[: len(logits)].copy_(logits)
        return scores

    def _incoming(self, batch: Batch) -> Tensor | None:
        return None if self._shard.is_first else self._stream[: len(batch.positions)]

    def _spread_tokens(self, tokens: Tensor | None, rows: Rows, links: Links) -> None:
        """One rank samples, since unlike cards could round a near tie differently."""
        place = self._device.place
        if tokens is not None:
            links.all_reduce(tokens.float())
        else:
            total = links.all_reduce(torch.zeros(len(rows.slots), device=place))
            self._batcher.last_tokens[upload([rows.slots], place)[0]] = total.int()

    def _empty(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(rows, columns, dtype=dtype, device=self._device.place)


class _NoPeers:
    """Collectives that give the right shapes and reach nobody."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x.expand(self._ranks, *x.shape)

    gather = all_gather
