"""The step loop: take requests, keep the workers fed, and report what they make."""

from collections import deque
from typing import NoReturn

from inspan.core.messages import Occupancy, Ready, Report, Submit
from inspan.core.settings import Settings
from inspan.core.step import StepResult
from inspan.engine.front_link import FrontLink
from inspan.engine.watchdog import Work
from inspan.engine.workers import Workers
from inspan.scheduler.scheduler import Scheduler

_LEAST_STEPS_IN_FLIGHT = 2  # the device runs one while the next is planned and launched


class StepLoop:
    """A step has ended once every rank says so. The last stage's first rank has its tokens."""

    def __init__(self, front: FrontLink, workers: Workers, settings: Settings, ready: Ready):
        stages = settings.pipeline_parallel_size
        self._front = front
        self._workers = workers
        self._life = ready.life
        self._scheduler = Scheduler(ready.capacity, stages)
        self._depth = max(stages, _LEAST_STEPS_IN_FLIGHT)
        self._sampling_rank = workers.size - settings.tensor_parallel_size
        self._results: list[deque[StepResult]] = [deque() for _ in range(workers.size)]
        self._step_tokens: deque[int] = deque()
        self._reported = Occupancy()

    @property
    def requests_in_flight(self) -> list[int]:
        return self._scheduler.requests_in_flight

    def run(self) -> NoReturn:
        while True:
            self._workers.wait(self._front.channel)
            self._take_orders()
            self._advance(self._ended_steps())
            owing = [rank for rank, results in enumerate(self._results) if not results]
            self._workers.watch(Work(owing, max(self._step_tokens)) if self._step_tokens else None)

    def _take_orders(self) -> None:
        for order in self._front.orders():
            if not isinstance(order, Submit):
                for request_id in order.request_ids:
                    self._scheduler.abort(request_id)
            elif order.life == self._life:
                for request in order.requests:
                    self._scheduler.add(request)

    def _ended_steps(self) -> list[StepResult]:
        for rank, message in self._workers.receive():
            if isinstance(message, StepResult):
                self._results[rank].append(message)
        ended = []
        while all(self._results):
            ended.append([results.popleft() for results in self._results][self._sampling_rank])
            self._step_tokens.popleft()
        return ended

    def _advance(self, ended: list[StepResult]) -> None:
        scheduler = self._scheduler
        outputs = [output for result in ended for output in scheduler.complete(result)]
        # The workers hear first, so that they never wait while the front is told.
        while scheduler.steps_in_flight < self._depth and (plan := scheduler.plan()):
            self._workers.crew.send_to_all(plan)
            self._step_tokens.append(sum(plan.counts))
        occupancy = scheduler.occupancy
        if ended or occupancy != self._reported:
            self._front.send(Report(outputs, occupancy, stepped=bool(ended)))
            self._reported = occupancy
