"""The step loop: take requests, keep the workers fed, and report what they make."""

import functools
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from inspan.core.ipc.heartbeat import BEAT_SECONDS
from inspan.core.protocol.messages import Occupancy, Ready, Report, Submit
from inspan.core.protocol.request import Constraint, Sampling
from inspan.core.protocol.step import Masks, StepPlan, StepResult
from inspan.core.protocol.tiers import Transferred
from inspan.core.settings import Settings
from inspan.engine.adapters import AdapterFiles, with_contents
from inspan.engine.front_link import FrontLink
from inspan.engine.grammar.guides import Guides, Matcher
from inspan.engine.pacing import Pacer
from inspan.engine.tiers import Courier
from inspan.engine.watchdog import Work, timeouts_for, timeouts_for_the_bus
from inspan.engine.workers import Workers
from inspan.scheduler.ledger import Ledger
from inspan.scheduler.packing import PackingScheduler
from inspan.scheduler.scheduler import Scheduler

_LEAST_STEPS_IN_FLIGHT = 2  # the device runs one while the next is planned and launched


class StepLoop:
    """A step has ended once every rank says so. The last stage's first rank has its tokens."""

    def __init__(
        self,
        front: FrontLink,
        workers: Workers,
        settings: Settings,
        ready: Ready,
        ledgers: list[Ledger],
        distrusts_from: int,
    ):
        stages = settings.pipeline_parallel_size
        self._front = front
        self._workers = workers
        self._life = ready.life
        adapter_slots = front.model.lora.slots if front.model and front.model.lora else 0
        is_encoder = front.model and front.model.spec.is_encoder
        self._scheduler = (PackingScheduler if is_encoder else Scheduler)(
            ready.capacity, stages, settings.enable_prefix_caching, ready.draft_costs, adapter_slots
        )
        self._scheduler.inherit(ledgers, distrusts_from)
        self._courier = Courier(self._scheduler, workers, settings.stall_seconds, front.notify)
        self._adapter_files = AdapterFiles()
        self._shares_files = settings.distributed_executor_backend != "ray"
        self._guides = Guides(self._scheduler, self._compile)
        self._depth = max(stages, _LEAST_STEPS_IN_FLIGHT)
        self._stages = stages
        self._pacer = Pacer(time.monotonic)
        self._delay = 0.0
        self._tensor_size = settings.tensor_parallel_size
        self._sampling_rank = workers.size - settings.tensor_parallel_size
        self._results: list[deque[StepResult]] = [deque() for _ in range(workers.size)]
        self._timeouts: deque[int] = deque()
        self._bus_timeouts = timeouts_for_the_bus(ready.workers)
        self._reported = Occupancy()
        self._expert_lookups: tuple[int, int] | None = None  # of all ranks, not yet reported

    @property
    def requests_in_flight(self) -> list[int]:
        return self._scheduler.requests_in_flight

    def run(self) -> None:
        """Until the front wants the workers parked, and no step is in flight."""
        self._courier.send()
        while self._timeouts or not self._front.wants_parking:
            if guides := self._guides:
                self._workers.wait(self._front.channel, guides.bell, seconds=guides.seconds_to_wait)
            else:
                self._workers.wait(self._front.channel, seconds=self._delay or None)
            self._take_orders()
            self._advance(self._ended_steps())
            owing = [rank for rank, results in enumerate(self._results) if not results]
            self._workers.watch(Work(owing, self._timeouts[0]) if self._timeouts else None)
            self._courier.watch(self._timeouts)
        self._scheduler.wind_down()
        self._courier.finish(self._front)

    def _take_orders(self) -> None:
        for order in self._front.orders():
            if not isinstance(order, Submit):
                for request_id in order.request_ids:
                    self._scheduler.abort(request_id)
                    self._guides.drop(request_id)
            elif order.life == self._life:
                if self._depth > self._stages:  # a pipeline's plans wait for tokens anyway
                    self._pacer.arrive()
                requests, failed = self._adapter_files.hold(order.requests)
                if failed:
                    self._front.send(Report(failed, self._reported, stepped=False))
                for request in requests:
                    if request.constraint is None:
                        self._scheduler.add(request)
                self._guides.add([request for request in requests if request.constraint])

    def _ended_steps(self) -> list[StepResult]:
        for rank, message in self._workers.receive():
            if isinstance(message, StepResult):
                self._results[rank].append(message)
                if new := message.expert_lookups:
                    hits, misses = self._expert_lookups or (0, 0)
                    self._expert_lookups = hits + new[0], misses + new[1]
            elif isinstance(message, Transferred):
                self._courier.hear(rank, message)
        ended = []
        while all(self._results):
            ended.append([results.popleft() for results in self._results][self._sampling_rank])
            self._timeouts.popleft()
        self._pacer.end(len(ended))
        if ended and (times := self._workers.times):
            times.end(len(ended))
        return ended

    def _advance(self, ended: list[StepResult]) -> None:
        scheduler, guides = self._scheduler, self._guides
        outputs = [output for result in ended for output in scheduler.complete(result)]
        if is_guiding := bool(guides):
            outputs += guides.follow(outputs)
        started: list[int] = []
        sizes: list[int] = []
        # The workers hear first, so that they never wait while the front is told.
        while not is_guiding or self._settle_masks():
            may_wait = not (is_guiding or self._reported.waiting)  # a newcomer would wait anyway
            self._delay = min(self._pacer.delay(), BEAT_SECONDS) if may_wait else 0.0
            is_full = self._delay or scheduler.steps_in_flight >= self._depth
            if is_full or self._front.wants_parking or not (plan := scheduler.plan()):
                break
            plan.awaits_masks = is_guiding and guides.owe_masks()
            self._send(plan)
            started += scheduler.just_started
            sizes.append(sum(plan.counts))
            self._pacer.begin(sizes[-1])
            self._timeouts.append(timeouts_for(plan) + self._bus_timeouts)
            if times := self._workers.times:
                times.begin(plan)
        self._courier.send()
        occupancy, tiers = scheduler.occupancy, self._courier.take_use()
        if ended or outputs or sizes or tiers or occupancy != self._reported:
            counts = scheduler.take_drafts(), self._expert_lookups, tiers
            self._front.send(Report(outputs, occupancy, bool(ended), started, sizes, *counts))
            self._reported, self._expert_lookups = occupancy, None

    def _send(self, plan: StepPlan) -> None:
        """Only the first stage has a use for pixels."""
        if plan.adapters and not self._shares_files:
            plan = with_contents(plan)
        if not plan.images:
            self._workers.group.send_to_all(plan)
            return
        for rank, channel in enumerate(self._workers.group.channels):
            channel.send(plan if rank < self._tensor_size else replace(plan, images=[]))

    def _settle_masks(self) -> bool:
        """Send the masks that the newest plan awaits. False if it must wait longer."""
        if not self._guides.owes_masks:
            return True
        masks = self._guides.take_masks()
        if masks is not None:
            for rank, channel in enumerate(self._workers.group.channels):
                channel.send(masks if rank == self._sampling_rank else Masks())
        return masks is not None

    def _compile(self, constraint: Constraint) -> Callable[[Sampling], Matcher]:
        from inspan.engine.grammar import matcher

        model = self._front.model
        assert model
        grammar = matcher.Grammar(constraint, model.tokenizer_folder, model.spec.vocab_size)
        return functools.partial(matcher.Matcher, grammar)
