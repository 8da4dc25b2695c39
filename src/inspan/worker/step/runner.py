"""One step on one rank: prepare, its share of the layers, and on the last stage the head."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inspan.core.model.speculation import NO_DRAFTS, Speculation
from inspan.core.model.vision import Image
from inspan.core.protocol.pools import StepLimits
from inspan.core.protocol.step import Masks, StepPlan, StepResult
from inspan.kernels.step import Step
from inspan.model.blocks import AnyDecoder, CacheFormat
from inspan.model.drafters.base import Drafter
from inspan.model.residual import Residual
from inspan.transport.links import Collectives, Links
from inspan.worker.device import Device
from inspan.worker.step.adapters import Adapters
from inspan.worker.step.drafting import Drafting
from inspan.worker.step.graphs import Graphs
from inspan.worker.step.handover import Handover
from inspan.worker.step.images import ImageFeatures
from inspan.worker.step.pools import Pools
from inspan.worker.step.results import PendingResult
from inspan.worker.step.rows import Bucket, Rows
from inspan.worker.step.sampler import Sampler
from inspan.worker.step.scores import PromptScores
from inspan.worker.step.slots import Slots
from inspan.worker.step.transfer import Download, Packet


class _Packed(NamedTuple):
    plan: StepPlan
    rows: Rows
    is_late: NDArray[np.bool_]  # the rows that draw after the graph
    bucket: Bucket | None  # of the graph, if one takes it
    packet: Packet[Step]
    graphs: Graphs


class Runner:
    def __init__(
        self,
        decoder: AnyDecoder,
        device: Device,
        links: Links | None,
        limits: StepLimits,
        tower: Callable[[Image], Tensor] | None = None,
        speculation: Speculation = NO_DRAFTS.speculation,
        drafter: Drafter | None = None,
        adapters: Adapters | None = None,
    ) -> None:
        spec, shard, torch_device = decoder.spec, decoder.shard, device.torch_device
        graph_pool, reads_draws = (
            cache(torch.cuda.graph_pool_handle),
            drafter and drafter.reads_draws,
        )
        self.vocab_size = spec.vocab_size
        self.graphs = Graphs(graph_pool)
        self._adapters = adapters
        self._adapted_graphs = Graphs(graph_pool)  # so that a step without adapters pays nothing
        self.slots = Slots(spec, limits, torch_device, speculation.fixed_kept, bool(reads_draws))
        self._decoder = decoder
        self._shard = shard
        self._device = device
        self._links: Links | None = links
        self._taps = drafter.taps if drafter else ()
        self._images = ImageFeatures(tower, torch_device) if tower else None
        self._decoding: _Packed | None = None
        self._sampler: Sampler | None = None
        self.drafting: Drafting | None = None
        self.take_expert_lookups: Callable[[], tuple[int, int]] | None = None
        blocks = list(decoder.caching)
        if shard.is_last and not spec.pooling:
            self._sampler = Sampler(device, shard, spec.vocab_size, self.slots.state)
        if self._sampler and limits.drafts:
            self.drafting = Drafting(
                speculation, drafter, device, self.slots, self._sampler, Graphs(graph_pool)
            )
            blocks += self.drafting.caching
        dtypes = device.cache_dtype, device.activation_dtype
        form = CacheFormat(limits.page_size, *dtypes, device.processors, limits.drafts)
        self.pools = Pools(blocks, form, limits, torch_device)
        if shard.stages > 1:
            self._handover = Handover(spec, limits, device)

    @property
    def waits_for_earlier_stage(self) -> bool:
        return not self._shard.is_first

    @property
    def _peers(self) -> Collectives | None:
        """The other ranks of this stage, if it has any."""
        return self._links if self._shard.ranks > 1 else None

    def launch(self, plan: StepPlan, await_masks: Callable[[], Masks] = Masks) -> PendingResult:
        """Queue the step. On a GPU this returns long before the step ends."""
        self._record(plan)
        return self.compute(self.propose(plan), await_masks)

    def propose(self, plan: StepPlan) -> StepPlan:
        drafting = self.drafting
        return drafting.before_step(plan, self.pools.lay_out, self._peers) if drafting else plan

    def collect(self, pending: PendingResult) -> StepResult:
        result = pending.result()
        if self._links:
            self._links.check()  # a sum that gave up must not leave as a token
        if self.take_expert_lookups:
            result.expert_lookups = self.take_expert_lookups()
        return result

    def rehearse(self, plan: StepPlan) -> None:
        """Call the kernels of a step without depending on what they make, to compile them."""
        links, self._links = self._links, _NoPeers(self._shard.ranks)
        try:
            self.launch(plan)
        finally:
            self._links = links

    def pass_on(self, plan: StepPlan) -> None:
        """Keep the other stages going through a made-up step, without computing it."""
        assert self._links
        stream = self._handover.buffer[: sum(plan.counts)]
        if not self._shard.is_first:
            self._links.receive(stream)
        if not self._shard.is_last:
            self._links.send(stream)

    def capture(self, bucket: Bucket) -> None:
        empty = partial(self.slots.pack, nothing := StepPlan(), self.slots.rows(nothing), bucket)
        if self._adapters:
            packet = empty(adapter_tiles=self._adapters.tiles)
            self._adapted_graphs.capture(bucket, packet, self._forward)
        self.graphs.capture(bucket, empty(), self._forward)
        if self.drafting and self.drafting.drafter and not bucket.prompts:
            self.drafting.capture(bucket, self.pools.lay_out, self._peers)

    def lay_out(self, plan: StepPlan) -> Step:
        """A step on which a caller can run the decoder itself, as often as it likes."""
        self._record(plan)
        rows = self.slots.rows(plan)
        step = self.slots.pack(plan, rows, rows.bucket).upload()[1]
        self._prepare(step)
        return step

    def compute(self, plan: StepPlan, await_masks: Callable[[], Masks] = Masks) -> PendingResult:
        """The rest of `launch`, once the slots have the plan's changes and drafts."""
        shard, sampler, links = self._shard, self._sampler, self._links
        _, rows, is_late, bucket, packet, graphs = self._pack(plan)
        features = self._images.take(plan, rows) if self._images else None
        prompt_scores = None
        if plan.scored_rows and sampler:
            prompt_scores = PromptScores(
                plan, rows, self.slots.known_tokens, self._device.torch_device
            )

        if links and not shard.is_first:
            links.receive(self._handover.buffer[: rows.bucket.tokens])
        if bucket:
            step, outputs = graphs.replay(bucket, packet)
        else:
            step = packet.upload()[1]
            step.image_features = features
            outputs = self._forward(step, prompt_scores)
        if links and not shard.is_last:
            links.send(self._handover.buffer[: rows.bucket.tokens])

        # Masks depend on the step before, so they are awaited once the forward pass is queued.
        masks = await_masks() if plan.awaits_masks else Masks()
        if sampler:
            logits, drawn, *streams = outputs
            scores = None
            if is_late.any():
                scores = sampler.draw_late(step, logits, drawn, rows, is_late, masks, self._peers)
                if self.drafting:
                    self.drafting.after_step(step, streams, drawn, self._peers, is_again=True)
            if shard.leads:
                matches = [self.drafting.matches] if self.drafting else []
                download = Download([drawn, *matches], self._device.torch_device)
                return PendingResult(download, rows, scores, prompt_scores)
        return self._unsampled(outputs, rows)

    def _unsampled(self, outputs: list[Tensor], rows: Rows) -> PendingResult:
        """The result of a rank that has no tokens to report."""
        return PendingResult(Download([], self._device.torch_device))

    def _record(self, plan: StepPlan) -> None:
        self.pools.record(plan)
        if self._sampler and plan.admissions:
            self._sampler.admit(plan.admissions)
        if self._adapters:
            self._adapters.record(plan)
        else:
            assert not plan.adapters
        self.slots.record(plan)

    def _pack(self, plan: StepPlan) -> _Packed:
        """While the same rows decode, only the device knows what changes, so the packet stays."""
        last = self._decoding
        if last and not plan.admissions and _shape(last.plan) == _shape(plan):
            return last
        rows, sampler = self.slots.rows(plan), self._sampler
        is_late = sampler.late_rows(rows, plan.awaits_masks) if sampler else rows.yields
        # Stages exchange only real tokens, so each may choose a graph or none by itself.
        is_eager = plan.scored_rows or (self._images and self._images.reach(plan))
        graphs, tiles = self.graphs, None
        if self._adapters and self._adapters.are_used(rows.slots):
            graphs, tiles = self._adapted_graphs, self._adapters.tiles
        bucket = None if is_eager else graphs.bucket_for(rows.bucket)
        packet = self.slots.pack(plan, rows, bucket or rows.bucket, is_late, adapter_tiles=tiles)
        packed = _Packed(plan, rows, is_late, bucket, packet, graphs)
        self._decoding = packed if bucket and not plan.tokens and rows.ahead.max() <= 0 else None
        return packed

    def _prepare(self, step: Step) -> None:
        self._device.kernels.prepare(step, self.slots.state, 0)
        self.pools.lay_out(step)

    def _forward(self, step: Step, scores: PromptScores | None = None) -> list[Tensor]:
        """All that a graph holds. The last stage returns logits, tokens and a drafter's streams."""
        decoder, sampler, links = self._decoder, self._sampler, self._peers
        tokens = len(step.tokens)
        self._prepare(step)
        step.tapped = dict.fromkeys(self._taps)
        # As the embedding does, the copy ends the layout's kernels before any that overlaps starts.
        incoming = None if self._shard.is_first else self._handover.take(tokens)
        needs_all = scores or len(decoder.spec.layers) - 1 in self._taps or not sampler
        stream = decoder.run_layers(step, links, incoming, None if needs_all else step.draw_tokens)
        if not sampler:
            self._handover.put(stream.settled())
            return []
        if scores:
            scores.compute(
                stream.settled(), lambda x: sampler.gather(decoder.logits(Residual(x)), links)
            )
        if needs_all and step.draw_tokens is not None:
            stream = Residual(stream.settled().index_select(0, step.draw_tokens))
        logits = decoder.logits(stream)
        drawn = sampler.draw(step, logits, links)
        streams = [one for one in step.tapped.values() if one is not None]
        step.tapped = {}  # or a graph's step would hold on to the graphs' shared memory
        if self.drafting:
            self.drafting.after_step(step, streams, drawn, links)
        return [logits, drawn, *streams]


def _shape(plan: StepPlan) -> object:
    return plan.slots, plan.counts, plan.awaits_masks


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
