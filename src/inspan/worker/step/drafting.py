"""Filling the slots' drafts: by lookups after each step, and by a drafter's passes before it."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from inspan.core.model.speculation import Speculation
from inspan.core.protocol.pools import Full
from inspan.core.protocol.step import StepPlan
from inspan.kernels.sampling.lookup import TokenPages
from inspan.kernels.step import Step
from inspan.model.blocks import CacheFormat, CachingBlock, PoolSpec, TensorSpec
from inspan.model.drafters.base import Drafter, Seen
from inspan.transport.links import Collectives
from inspan.worker.device import Device
from inspan.worker.step.graphs import Graphs
from inspan.worker.step.rows import Bucket, Rows
from inspan.worker.step.sampler import Sampler
from inspan.worker.step.slots import Slots


class _PastTokens(CachingBlock):
    layout_key = TokenPages

    def pool(self, form: CacheFormat) -> PoolSpec:
        return PoolSpec(Full(), (TensorSpec((form.page_size,), torch.int32),))

    def bind(self, tensors: list[Tensor]) -> None:
        (self._pages,) = tensors

    def lay_out(self, step: Step, page_table: Tensor, form: CacheFormat) -> TokenPages:
        return TokenPages(self._pages, page_table)


class Drafting:
    def __init__(
        self,
        speculation: Speculation,
        drafter: Drafter | None,
        device: Device,
        slots: Slots,
        sampler: Sampler,
        graphs: Graphs,
    ) -> None:
        self.drafter = drafter
        self.caching = [*(drafter.caching if drafter else ())]
        self.matches = torch.zeros_like(slots.state.lengths)  # each slot's, by its last lookup
        self._speculation = speculation
        self._kernels = device.kernels
        self._slots = slots
        self._sampler = sampler
        self._graphs = graphs
        if speculation.lookup:
            self.caching.append(_PastTokens())
        if drafter:
            drafter.open_slots(len(self.matches))
        # On a CPU the last step has ended, so a row can leave out the drafts that it lacks.
        self.trims = not (drafter or device.is_gpu)

    def after_step(
        self,
        step: Step,
        streams: list[Tensor],
        drawn: Tensor,
        links: Collectives | None,
        is_again: bool = False,
    ) -> None:
        """This is part of the step's graph, and runs again if some tokens are drawn late."""
        state, drafter = self._slots.state, self.drafter
        if lengths := self._speculation.lookup:
            self._kernels.look_up(step, step.layouts[TokenPages], state, lengths, self.matches)
        if drafter and step.following is not None:
            late = drawn[(-1 - step.following).clamp(min=0)].clamp(min=0)
            firsts, counts, slots, starts = step.rows.unbind(1)
            kept = (state.lengths[slots] - starts).clamp(max=counts)
            newest = firsts + (kept - 1).clamp(min=0)
            following = torch.where(step.following < 0, late, step.following)
            drafter.absorb(step, Seen(streams, following, newest), links)
        elif drafter and not is_again:
            drafter.absorb(step, Seen(streams), links)

    def before_step(
        self, plan: StepPlan, lay_out: Callable[..., None], links: Collectives | None
    ) -> StepPlan:
        """The plan as it is to be computed, with its drafts in the slots."""
        if not (self.trims or self.drafter) or max(plan.counts) == 1:
            return plan
        rows = self._slots.rows(plan)
        drafts = rows.draws - 1
        if self.trims:
            found = self._speculation.offers(self.matches.numpy()[rows.slots])
            return replace(plan, counts=(rows.counts - drafts + np.minimum(drafts, found)).tolist())
        if drafter := self.drafter:
            for done in range(min(drafts.max(), 1 if drafter.is_block else drafts.max())):
                own = drafts > done
                counts = rows.counts[own] if drafter.is_block else np.ones_like(drafts[own])
                part = StepPlan(
                    *(one.tolist() for one in (rows.slots[own], rows.starts[own], counts))
                )
                self._run_pass(part, done, lay_out, links)
        return plan

    def capture(
        self, bucket: Bucket, lay_out: Callable[..., None], links: Collectives | None
    ) -> None:
        empty = self._slots.pack(nothing := StepPlan(), self._slots.rows(nothing), bucket)
        self._graphs.capture(bucket, empty, partial(self._draft, lay_out=lay_out, links=links))

    def _run_pass(
        self, plan: StepPlan, done: int, lay_out: Callable[..., None], links: Collectives | None
    ) -> None:
        rows: Rows = self._slots.rows(plan)
        bucket = self._graphs.bucket_for(rows.bucket)
        packet = self._slots.pack(plan, rows, bucket or rows.bucket, ahead=done)
        if bucket:
            self._graphs.replay(bucket, packet)
        else:
            self._draft(packet.upload()[1], lay_out, links)

    def _draft(
        self, step: Step, lay_out: Callable[..., None], links: Collectives | None
    ) -> list[Tensor]:
        drafter, state, slots = self.drafter, self._slots.state, step.slots
        assert drafter
        self._kernels.prepare(step, state, drafter.lag)
        lay_out(step, drafter.caching)
        positions = step.positions + drafter.lag
        pick = partial(self._sampler.pick, slots=slots, positions=positions, links=links)
        guesses = drafter.draft(step, pick, links)
        # A long match is the better guess.
        places = (positions + 1 - state.lengths[slots]).clamp(0, state.next_tokens.shape[1] - 1)
        looked_up = state.next_tokens[slots, places]
        state.next_tokens[slots, places] = torch.where(self.matches[slots] > 0, looked_up, guesses)
        return []
