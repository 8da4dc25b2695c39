"""One step on one rank: prepare, its share of the layers, and on the last stage the head."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from inspan.core.pools import StepLimits
from inspan.core.step import Masks, StepPlan, StepResult
from inspan.core.vision import Image
from inspan.kernels.step import REJECTED, Step
from inspan.model.blocks import AnyDecoder, CacheFormat
from inspan.model.residual import Residual
from inspan.transport.links import Collectives, Links
from inspan.worker.device import Device
from inspan.worker.step.graphs import Graphs
from inspan.worker.step.images import ImageFeatures
from inspan.worker.step.pools import Pools
from inspan.worker.step.rows import Bucket, Rows
from inspan.worker.step.sampler import Sampler
from inspan.worker.step.scores import DrawScores, PromptScores
from inspan.worker.step.slots import Slots
from inspan.worker.step.transfer import Download


@dataclass
class PendingResult:
    """A step that the device may still be working on. Only the rank that samples has `rows`."""

    download: Download
    rows: Rows | None = None
    scores: DrawScores | None = None
    prompt_scores: PromptScores | None = None

    def result(self) -> StepResult:
        lists, rows = self.download.lists(), self.rows
        if rows is None:
            return StepResult([])
        spans = zip(rows.first_draws.tolist(), (rows.draws * rows.yields).tolist(), strict=True)
        tokens = [[t for t in lists[0][at : at + count] if t != REJECTED] for at, count in spans]
        return StepResult(
            tokens,
            self.scores.by_row(tokens) if self.scores else {},
            self.prompt_scores.by_row() if self.prompt_scores else {},
        )


class Runner:
    def __init__(
        self,
        decoder: AnyDecoder,
        device: Device,
        links: Links | None,
        limits: StepLimits,
        tower: Callable[[Image], Tensor] | None = None,
    ) -> None:
        spec, shard, place = decoder.spec, decoder.shard, device.place
        form = CacheFormat(
            limits.page_size, device.cache_dtype, device.activation_dtype, device.processors
        )
        self.graphs = Graphs()
        self.pools = Pools(decoder.caching, form, limits, place)
        self._decoder = decoder
        self._shard = shard
        self._device = device
        self._links = links
        self._slots = Slots(spec, limits.max_num_seqs, place)
        self._images = ImageFeatures(tower, place) if tower else None
        self._sampler = None
        if shard.is_last:
            self._sampler = Sampler(device, shard, spec.vocab_size, self._slots.state)
        if shard.stages > 1:  # at an address that lasts, for graphs
            shape = limits.max_num_batched_tokens, spec.hidden_size
            self._stream = torch.empty(shape, dtype=device.activation_dtype, device=place)

    @property
    def waits_for_earlier_stage(self) -> bool:
        return not self._shard.is_first

    def launch(self, plan: StepPlan, await_masks: Callable[[], Masks] = Masks) -> PendingResult:
        """Queue the step. On a GPU this returns long before the step ends."""
        return self._launch(plan, await_masks, self._links)

    def collect(self, pending: PendingResult) -> StepResult:
        result = pending.result()
        if self._links:
            self._links.check()  # a sum that gave up must not leave as a token
        return result

    def rehearse(self, plan: StepPlan) -> None:
        """Call the kernels of a step without depending on what they make, to compile them."""
        self._launch(plan, Masks, _NoPeers(self._shard.ranks))

    def capture(self, bucket: Bucket) -> None:
        rows = self._slots.record(nothing := StepPlan())
        empty = self._slots.pack(nothing, rows, bucket, rows.yields)
        self.graphs.capture(bucket, empty, partial(self._forward, links=self._links))

    def lay_out(self, plan: StepPlan) -> Step:
        """A step on which a caller can run the decoder itself, as often as it likes."""
        rows = self._record(plan)
        step = self._slots.pack(plan, rows, rows.bucket, rows.yields).upload()[1]
        self._prepare(step)
        return step

    def _launch(
        self, plan: StepPlan, await_masks: Callable[[], Masks], links: Links | None
    ) -> PendingResult:
        rows, shard, sampler = self._record(plan), self._shard, self._sampler
        features = self._images.take(plan, rows) if self._images else None
        is_late = sampler.late_rows(rows, plan.awaits_masks) if sampler else rows.yields
        prompt_scores = None
        if plan.scored_rows and sampler:
            prompt_scores = PromptScores(plan, rows, self._slots.known_tokens, self._device.place)
        # Stages exchange only real tokens, so each may choose a graph or none by itself.
        bucket = None if prompt_scores or features else self.graphs.bucket_for(rows.bucket)
        packet = self._slots.pack(plan, rows, bucket or rows.bucket, rows.yields & ~is_late)

        if links and not shard.is_first:
            links.receive(self._stream[: rows.bucket.tokens])
        if bucket:
            step, outputs = self.graphs.replay(bucket, packet)
        else:
            step = packet.upload()[1]
            step.image_features = features
            outputs = self._forward(step, links, prompt_scores)
        if links and not shard.is_last:
            links.send(self._stream[: rows.bucket.tokens])

        # Masks depend on the step before, so they are awaited once the forward pass is queued.
        masks = await_masks() if plan.awaits_masks else Masks()
        if sampler:
            logits, drawn = outputs
            scores = None
            if is_late.any():
                scores = sampler.draw_late(step, logits, drawn, rows, is_late, masks, links)
            if shard.leads:
                download = Download([drawn], self._device.place)
                return PendingResult(download, rows, scores, prompt_scores)
        return PendingResult(Download([], self._device.place))

    def _record(self, plan: StepPlan) -> Rows:
        self.pools.record(plan)
        if self._sampler and plan.admissions:
            self._sampler.admit(plan.admissions)
        return self._slots.record(plan)

    def _prepare(self, step: Step) -> None:
        self._device.kernels.prepare(step, self._slots.state, 0)
        self.pools.lay_out(step)

    def _forward(
        self, step: Step, links: Collectives | None, scores: PromptScores | None = None
    ) -> list[Tensor]:
        """All that a graph holds. The last stage returns its logits, and the tokens drawn."""
        decoder, sampler, tokens = self._decoder, self._sampler, len(step.tokens)
        self._prepare(step)
        incoming = None if self._shard.is_first else self._stream[:tokens]
        keep = step.draw_tokens if sampler and not scores else None
        stream = decoder.run_layers(step, links, incoming, keep)
        if not sampler:
            self._stream[:tokens].copy_(stream.settled())
            return []
        if scores and step.draw_tokens is not None:
            hidden = stream.settled()
            scores.compute(hidden, lambda x: sampler.gather(decoder.logits(Residual(x)), links))
            stream = Residual(hidden.index_select(0, step.draw_tokens))
        logits = decoder.logits(stream)
        return [logits, sampler.draw(step, logits, links)]


class _NoPeers(Links):
    """Links that give the right shapes and reach nobody."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x.expand(self._ranks, *x.shape)

    gather = all_gather

    def send(self, x: Tensor) -> None: ...

    def receive(self, into: Tensor) -> None: ...

    def check(self) -> None: ...
